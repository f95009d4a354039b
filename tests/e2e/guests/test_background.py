"""Background commands, and commands that outlive the daemon."""

import signal

import pytest
from driver import BUILD, kill, processes, wait_until
from guests import PATIENCE, detach_words, guest_files, shell

import lamella as package

pytestmark = pytest.mark.guest


def until(flag):
    return f"until [ -e /run/{flag} ]; do sleep 0.1; done"


def holders_of(lamella):
    return processes("--full", f"^[^ ]+ hold {lamella.root}")


def check_the_command_line(lamella):
    script = f"echo $A; echo oops >&2; {until('go')}; echo late; exit 3"
    first = lamella.run("exec", "-d", "-e", "A=early", "disk", "sh", "-c", script).stdout.strip()
    wait_until(lambda: lamella.run("command", "logs", "disk", first).stderr == "oops\n", PATIENCE)
    done = lamella.run("command", "wait", "disk", first, "--timeout", "10ms")
    assert done.returncode == 125 and "still running" in done.stderr

    kill(lamella("status")["pid"])
    [state] = lamella("command", "ls", "disk")
    assert (state["id"], state["running"], state["status"]) == (first, True, None)
    shell(lamella, "disk", "touch /run/go")
    assert lamella.run("command", "logs", "-f", "disk", first).stdout == "early\nlate\n"
    assert lamella.run("command", "wait", "disk", first).returncode == 3
    assert "exited (3)" in lamella.run("command", "ls", "disk").stdout

    second = lamella("exec", "-d", "disk", "sleep", "1000")["id"]
    lamella("command", "kill", "disk", second, "--signal", "term")
    assert lamella.run("command", "wait", "disk", second).returncode == 128 + signal.SIGTERM
    assert not lamella("command", "kill", "disk", second)["running"]
    assert "not a signal" in lamella.refuses("command", "kill", "disk", second, "-s", "nope")
    assert "no command" in lamella.refuses("command", "logs", "disk", "absent")


def check_handles(client):
    def start(script, **options):
        return client.command("disk", client.start_command("disk", script, **options).id)

    whole = "".join(f"{number}\n" for number in range(1, 50001))
    long = start("seq 50000; cat >&2", max_output=100, stdin=b"\xff", id="long")
    result = long.wait(check=True)
    assert (result.stdout, result.raw_stderr, result.truncated) == (whole[-100:], b"\xff", True)
    rest = client.command_output("disk", "long", stdout_from=len(whole) - 6)
    assert (rest.stdout, rest.stdout_bytes, rest.truncated) == ("50000\n", len(whole), False)
    with pytest.raises(package.ExistsError):
        start("true", id="long")

    late, wrong = start("sleep 1000", timeout=0.1), start("true", user="nobody-here")
    assert late.wait().timed_out
    with pytest.raises(package.FailedError, match="no user"):
        wrong.wait()

    trapping = start("trap 'echo caught' USR1; echo up; while :; do sleep 0.1; done")
    wait_until(lambda: trapping.poll().stdout == "up\n", PATIENCE)
    trapping.kill(signal.SIGUSR1)
    wait_until(lambda: trapping.poll().stdout == "up\ncaught\n", PATIENCE)
    with pytest.raises(package.TimedOutError):
        trapping.wait(0.01)
    trapping.kill()
    pieces = []
    assert trapping.wait(on_stdout=pieces.append).status == 128 + signal.SIGKILL
    assert b"".join(pieces) == b"up\ncaught\n"


def check_exec_across_restarts(lamella, client):
    known = client.commands("disk")
    restarts = {b"one": lambda: lamella("shutdown"), b"two": lambda: kill(lamella("status")["pid"])}
    pieces = []

    def restart_and_proceed(piece):
        pieces.append(piece)
        if restart := restarts.get(piece):
            restart()
            shell(lamella, "disk", f"touch /run/{piece.decode()}")

    script = f"printf one; {until('one')}; printf two; {until('two')}; echo end >&2; exit 4"
    result = client.exec("disk", script, on_stdout=restart_and_proceed)
    assert (result.status, result.stderr, result.truncated) == (4, "end\n", False)
    assert pieces == [b"one", b"two"]
    assert client.commands("disk") == known, "an exec is forgotten once its caller has the result"


def test_background_commands(lamella, busybox):
    lamella("fork", busybox, "disk")
    lamella(*detach_words("disk"))
    client = package.Client(lamella.root, program=BUILD / "lamella")
    assert client.commands("disk") == []
    check_the_command_line(lamella)
    check_handles(client)
    check_exec_across_restarts(lamella, client)

    client.start_command("disk", "sleep 1000")
    assert len(holders_of(lamella)) == 1
    lamella("stop", "disk")
    wait_until(lambda: not holders_of(lamella))
    assert guest_files(lamella) == []
    assert client.commands("disk") == []
    assert "no guest" in lamella.refuses("command", "kill", "disk", "long")
