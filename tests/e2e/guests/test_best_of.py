"""examples/best_of.py, with real guests."""

import os
import re
import signal
import subprocess
import sys

import pytest
from driver import BUILD, REPO, wait_until
from fleet import FULL_SIZE
from guests import PATIENCE, guest_files, started

SANDBOXES = 20 if FULL_SIZE else 3
BEFORE = ["base", "base@ready", "busybox"]


@pytest.fixture
def best_of(lamella, busybox):
    lamella("fork", busybox, "base")
    lamella("snapshot", "base@ready")
    env = os.environ | {
        "LAMELLA_ROOT": str(lamella.root),
        "PATH": f"{BUILD}:{os.environ['PATH']}",
        "PYTHONPATH": str(REPO / "python"),
    }
    program = [sys.executable, REPO / "examples/best_of.py", "base@ready", "--memory", "128M"]
    return lambda *words: started([*program, *words], env=env, stdin=subprocess.DEVNULL, text=True)


@pytest.mark.guest
def test_it_keeps_the_best_and_removes_the_rest(best_of, lamella, work):
    with best_of("--count", str(SANDBOXES)) as program:
        output, errors = program.communicate()
    assert (program.returncode, errors) == (0, ""), output
    *tries, (_, kept) = [line.split("\t") for line in output.splitlines()]
    assert len({command for _, command in tries}) == SANDBOXES
    scores = sorted(int(score) for score, _ in tries)
    assert scores[0] < scores[-1]

    assert sorted(lamella.names()) == [*BEFORE, kept]
    lamella("cp", f"{kept}:/packed", work / "packed")
    assert sum(file.stat().st_size for file in (work / "packed").iterdir()) == scores[0]
    assert lamella("inspect", kept)["parent"] == "base@ready"
    assert guest_files(lamella) == [] and lamella("verify")["ok"]


@pytest.mark.guest
def test_an_interruption_leaves_nothing(best_of, lamella):
    with best_of("--parallel", "2", *["--try", "sleep 1000"] * SANDBOXES) as program:
        wait_until(lambda: sum("vmm" in one for one in lamella("status")["guests"]) == 2, PATIENCE)
        assert len(lamella.names()) == len(BEFORE) + SANDBOXES
        program.send_signal(signal.SIGINT)
        program.send_signal(signal.SIGTERM)
        assert program.communicate()[1] == "best_of: interrupted\n"
    assert sorted(lamella.names()) == BEFORE and guest_files(lamella) == []


def test_a_failure_leaves_nothing(best_of, lamella):
    with best_of("--count", "3", "--memory", "1M") as program:
        output, errors = program.communicate()
    # anyio makes asyncio log this if a task is cancelled just as its Unix socket gets an answer.
    errors = re.sub(r"(?s)Exception in callback Future.set_result.*?: invalid state\n", "", errors)
    assert (program.returncode, output, errors.count("\n")) == (1, "", 1) and "too little" in errors
    assert sorted(lamella.names()) == BEFORE
