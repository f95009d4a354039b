# Completes lamella in bash. The program itself says what may come next.
_lamella() {
  local line=${COMP_LINE:0:COMP_POINT} words word
  # bash's own words end at each @, : and =. read keeps them whole, and undoes backslashes.
  # shellcheck disable=SC2162
  read -a words <<<"$line"
  [[ $line == *[^\\][[:space:]] ]] && words+=("")
  words=("${words[@]/#\~\//$HOME/}")
  # bash replaces only $2, the end of the last word.
  local kept=${words[-1]%"$2"}
  COMPREPLY=()
  while IFS=$'\t' read -r word _; do
    if [[ $word == :files ]]; then
      compopt -o default
    else
      COMPREPLY+=("${word#"$kept"}")
    fi
  done < <("${words[0]}" complete -- "${words[@]:1}" 2>/dev/null)
}
complete -F _lamella lamella
