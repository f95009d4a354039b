"""diff by path and as a patch, checked by applying it with git and GNU patch."""

import os
import random
import shutil

import pytest
from driver import MIB, tool

LINES = [f"line {number}\n" for number in range(3000)]
# It has no newline, since GNU patch 2.8 refuses to write such a file.
ODD_NAME = os.fsdecode(b'caf\xe9 "\\\t\r')
SHUFFLED = "".join(random.Random(1).sample(LINES, len(LINES)))
# Each path's content before and after. None is no file.
TEXTS = {
    "work/edited": ("".join(LINES), "".join([*LINES[:9], "né\n", *LINES[12:], "end"])),
    "work/shuffled": ("".join(LINES), SHUFFLED),
    "work/ended": ("no newline", "no newline\n"),
    "work/dos": ("a\r\nb\r\n", "a\r\nc\r\n"),
    "work/new dir/two words": (None, "-- a\n++ b\n"),
    "work/gone": ("old\n", None),
    "work/emptied": ("old\n", ""),
    "work/new-empty": (None, ""),
    "work/old-empty": ("", None),
    "work/script": ("true\n", "true\n"),
    f"work/{ODD_NAME}": ("a\n", "b\n"),
    "work/becomes-link": ("a\n", None),
    "worker": ("a\n", "b\n"),
}


def contents(top):
    return {
        path.relative_to(top): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in top.rglob("*")
        if path.is_symlink() or path.is_file()
    }


@pytest.fixture
def trees(lamella, work):
    """The trees and images a and b."""
    for side, name in enumerate("ab"):
        for path, texts in TEXTS.items():
            if texts[side] is not None:
                (work / name / path).parent.mkdir(parents=True, exist_ok=True)
                (work / name / path).write_bytes(texts[side].encode())
        (work / name / "work/link").symlink_to(f"to-{name}")
        (work / name / "home").symlink_to("work")
    (work / "b/work/script").chmod(0o755)
    (work / "b/work/becomes-link").symlink_to("edited")
    (work / "b/work/.git").mkdir()
    (work / "b/work/.git/HEAD").write_text("main\n")
    (work / "b/work/zero").write_bytes(b"a\0b")
    (work / "b/work/latin").write_bytes(b"caf\xe9\n")
    (work / "b/work/huge").write_text("a\n" * 3 * MIB)
    os.mkfifo(work / "b/work/pipe")
    for name in "ab":
        lamella("import", name, name, "--size", "32M")


def test_git_and_patch_apply_it(lamella, work, trees):
    patch = lamella.run("diff", "a", "b", "--patch", text=False).stdout
    assert lamella("diff", "a", "b", "--patch")["patch"].encode() == patch
    assert b"@@ -7,9 +7,7 @@\n line 6\n" in patch
    left_out = {
        ".git/HEAD": "Git",
        "huge": "Large",
        "latin": "Binary",
        "pipe": "Special",
        "zero": "Binary",
    }
    assert patch.decode().splitlines()[:5] == [
        f"{kind} files a/work/{name} and b/work/{name} differ" for name, kind in left_out.items()
    ]
    for name in left_out:
        (work / "b/work" / name).unlink()
    (work / "patch.txt").write_bytes(patch)
    for command in (["git", "apply"], ["patch", "--batch", "-p1", "-i"]):
        copy = shutil.copytree(work / "a", work / command[0], symlinks=True)
        tool("git", "init", "-q", "--separate-git-dir", work / f"{command[0]}.git", copy)
        tool(*command, work / "patch.txt", cwd=copy, errors="replace")
        (copy / ".git").unlink()
        assert contents(copy) == contents(work / "b")
    assert lamella.run("diff", "b", "b", "--patch").stdout == ""


def test_git_applies_it_to_a_name_with_a_newline(lamella, work):
    for name in "ab":
        (work / name).mkdir()
        (work / name / "two\nlines").write_text(name)
        lamella("import", name, name, "--size", "8M")
    tool("git", "apply", input=lamella("diff", "a", "b", "--patch")["patch"], cwd=work / "a")
    assert contents(work / "a") == contents(work / "b")


def test_a_path_limits_it(lamella, trees):
    def paths(path):
        return [one["path"] for one in lamella("diff", "a", "b", "--path", path)["changes"]]

    inside = [path for path in paths("/") if path not in ("/", "/worker", "/home")]
    assert "/work/gone" in inside and "/worker" in paths("/")
    assert paths("/work") == paths("work/") == paths("/home/.") == inside
    assert paths("/home/gone") == ["/work/gone"]
    assert paths("/work/link") == ["/work/link"]
    assert paths("/work/new dir/two words") == ["/work/new dir/two words"]
    assert len(paths(f"/work/{ODD_NAME}")) == 1
    assert lamella.run("diff", "a", "b", "--path", "/worker", "--patch").stdout == (
        "diff --git a/worker b/worker\n--- a/worker\n+++ b/worker\n@@ -1,1 +1,1 @@\n-a\n+b\n"
    )
    assert "neither 'a' nor 'b' has /wrok" in lamella.refuses("diff", "a", "b", "--path", "/wrok")


def test_a_terminal_gets_no_escape_sequence(lamella, work):
    for name in "ab":
        (work / name).mkdir()
        (work / name / "file").write_text(f"\t{name}\x1b[2J\n")
        lamella("import", name, name, "--size", "8M")
    ours, theirs = os.openpty()
    lamella.run("diff", "a", "b", "--patch", capture_output=False, stdout=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal:
        while b"+\tb" not in shown or not shown.endswith(b"\n"):
            shown += terminal.read(4096)
    assert b"+\tb\\x1b[2J" in shown and b"\x1b" not in shown
