"""Who reads a mounted file system, and what its users can rely on."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from driver import BUILD, tool
from mounting import NOBODY, Nobody, exported_file, needs_fuse, servers_of

pytestmark = needs_fuse

# Stands in for an e2fsck that a file system has taken over.
TAKEN_OVER = """#!/bin/sh
true <>disk && printf '[disk]'
{{ read -r line <{victim}; }} 2>&- && printf '[read]'
{{ echo x >>{victim}; }} 2>&- && printf '[write]'
{{ true >{victim}.new; }} 2>&- && printf '[create]'
{{ kill -0 $PPID; }} 2>&- && printf '[signal]'
exit 0
"""


def test_only_a_trusted_mount_reaches_the_kernel(lamella, mounted, flags):
    assert tool("findmnt", "-no", "FSTYPE", mounted).strip() == ("ext4" if flags else "fuse.ext4")
    if flags:
        return
    relay, fuse2fs = servers_of(lamella)
    for pid in (relay, fuse2fs):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = {key: value.split() for key, value in (line.split(":", 1) for line in lines)}
        assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
        assert int(status["CapPrm"][0], 16) == 0
        assert (status["Seccomp"], status["NoNewPrivs"]) == (["2"], ["1"])
    held = {os.readlink(one) for one in Path(f"/proc/{fuse2fs}/fd").iterdir()}
    assert [one for one in held if one.startswith("/dev/")] == ["/dev/null"]


def test_an_e2fsck_that_was_taken_over_reaches_only_its_disk(work):
    victim, program = work / "victim", work / "e2fsck"
    victim.write_text("secret\n")
    program.write_text(TAKEN_OVER.format(victim=victim))
    (work / "disk").touch()
    for path in (work, victim, program):
        path.chmod(0o777)
    done = subprocess.run(
        [BUILD / "lamella-mount", "check", work / "disk"],
        env={"PATH": str(work), "AWS_EC2_METADATA_DISABLED": "true"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "[disk]")
    assert victim.read_text() == "secret\n"


def test_other_users_get_what_owners_and_modes_allow(work, mounted):
    work.chmod(0o755)
    (mounted / "secret").touch(0o600)
    tool("sh", "-c", "umask 0; mkdir shared; chgrp 7 shared; chmod g+s shared", cwd=mounted)
    script = "cat hello && ! cat secret && ! touch new && umask 002 && mkdir shared/own"
    assert tool(*Nobody.PREFIX, "sh", "-c", script, cwd=mounted) == "hello"
    own = (mounted / "shared/own").stat()
    assert (own.st_uid, own.st_gid, own.st_mode & 0o7777) == (NOBODY, 7, 0o2775)


def test_programs_run_and_set_id_bits_count_only_when_asked_for(work, mounted):
    work.chmod(0o755)
    program = Path(shutil.copy("/usr/bin/id", mounted))
    program.chmod(0o4755)
    assert int(tool(*Nobody.PREFIX, program, "-u")) == NOBODY
    tool("mount", "-o", "remount,bind,suid", mounted)
    assert int(tool(*Nobody.PREFIX, program, "-u")) == 0


@pytest.mark.parametrize("flags", [[]], ids=["confined"])
def test_a_write_shows_under_each_name_of_a_file(mounted):
    os.link(mounted / "hello", mounted / "other")
    assert (mounted / "other").read_text() == "hello"
    with (mounted / "hello").open("r+") as file:
        file.write("HELLO")
    assert (mounted / "other").read_text() == "HELLO"


def test_a_name_that_is_too_long_is_refused(lamella, mounted):
    with pytest.raises(OSError, match="too long"):
        (mounted / "hello").rename(mounted / ("x" * 256))
    (mounted / "hello").rename(mounted / ("x" * 255))
    lamella("umount", mounted)
    assert exported_file(lamella, "d", "x" * 255) == "hello"


def test_a_hole_takes_no_bytes_beside_it(mounted, flags):
    file = mounted / "file"
    file.write_bytes(b"x" * 16384)
    tool("fallocate", "--punch-hole", "--offset", 8192, "--length", 4096, file)
    small = subprocess.run(["fallocate", "--punch-hole", "--length", "100", file])
    assert (small.returncode == 0) == bool(flags)
    head = bytes(100) if flags else b"x" * 100
    assert file.read_bytes() == head + b"x" * 8092 + bytes(4096) + b"x" * 4096


def test_a_damaged_file_system_is_not_left_to_the_kernel(lamella, work):
    tool("mkfs.ext4", "-q", work / "fs.raw", "16M")
    tool("debugfs", "-w", "-R", "ssv state 3", work / "fs.raw")
    lamella("import", "fs.raw", "img")
    lamella("fork", "img", "d")
    message = lamella.refuses("mount", "d", "dir")
    assert "check it with e2fsck" in message and "--trusted" not in message


@pytest.mark.parametrize("feature", ["inline_data", "quota"])
def test_fuse2fs_does_not_change_what_it_would_spoil(lamella, work, feature):
    tool("mkfs.ext4", "-q", "-O", feature, work / "fs.raw", "16M")
    lamella("import", "fs.raw", "img")
    lamella("fork", "img", "d")
    assert feature in lamella.refuses("mount", "d", "dir")
    if feature == "quota" and b"quotas not supported" in Path("/usr/bin/fuse2fs").read_bytes():
        assert "'lamella cp'" in lamella.refuses("mount", "img", "dir")
        return
    lamella("mount", "img", "dir")
    assert os.listdir(work / "dir") == ["lost+found"]
