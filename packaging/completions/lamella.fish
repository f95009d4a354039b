# Completes lamella in fish. The program itself says what may come next.
function __lamella_complete
    set -l words (commandline -opc | string replace -r '^~/' $HOME/)
    set -l typed (commandline -ct)
    for line in ($words[1] complete -- $words[2..] "$typed" 2>/dev/null)
        if test $line = :files
            __fish_complete_path "$typed"
        else
            echo $line
        end
    end
end
complete --command lamella --no-files --arguments '(__lamella_complete)'
