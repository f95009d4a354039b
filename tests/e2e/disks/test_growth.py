"""The ext4 inside a disk grows with it."""

import os
import random
import subprocess

import pytest
from driver import GIB, MIB, TIB, allocated, forbidding, tool, wait_until
from mounting import Nobody, ext4_size, file_in, import_tree, needs_fuse, needs_loop, needs_root

SECCOMP = 317
LANDLOCK_CREATE_RULESET = 444


def checked(lamella, ref):
    """A raw copy, which e2fsck finds clean."""
    lamella("export", ref, "out.raw")
    tool("e2fsck", "-fn", lamella.work / "out.raw")
    return lamella.work / "out.raw"


@needs_fuse
@pytest.mark.parametrize(
    ("size", "cost"), [(100 * GIB, MIB), pytest.param(TIB, 8 * MIB, marks=pytest.mark.heavy)]
)
def test_a_small_image_makes_a_large_disk_for_little(lamella, size, cost):
    import_tree(lamella, "200M")
    before = allocated(lamella.root / "layers")
    made = lamella("create", "d", "--from", "img", "--size", size)
    assert made == {"name": "d", "size_bytes": size, "file_system": "grown"}
    assert allocated(lamella.root / "layers") - before < cost
    raw = lamella("attach", "d", "--file", "d.img")["path"]
    tool("e2fsck", "-fn", raw)
    assert (ext4_size(raw), file_in(raw, "hello")) == (size, "hello")
    assert ext4_size(checked(lamella, "img")) == 200 * MIB


@pytest.mark.parametrize(
    ("options", "size", "confine"),
    [
        (["-t", "ext2", "-b", "1024", "-O", "^resize_inode"], GIB, None),
        (["-t", "ext4", "-b", "4096", "-O", "^resize_inode,^flex_bg"], 20 * GIB, None),
        (
            ["-t", "ext4", "-b", "4096", "-O", "^resize_inode,^flex_bg"],
            20 * GIB,
            forbidding(SECCOMP),
        ),
    ],
)
def test_file_systems_whose_content_must_move(lamella, work, options, size, confine):
    assert lamella.run("status", preexec_fn=confine).returncode == 0
    (work / "tree").mkdir()
    content = random.Random(1).randbytes(3 * MIB).hex()
    (work / "tree" / "big").write_text(content)
    tool("mke2fs", "-q", *options, "-d", work / "tree", work / "in.raw", "16M")
    lamella("import", "in.raw", "img")
    lamella("create", "d", "--from", "img", "--size", size)
    raw = checked(lamella, "d")
    assert ext4_size(raw) == size
    assert file_in(raw, "big") == content


def test_resize_says_what_became_of_the_file_system(lamella):
    import_tree(lamella)
    lamella("fork", "img", "d")
    lamella.attach_nbd("d")
    assert "not its file system" in lamella.run("resize", "d", "1G").stdout
    lamella("detach", "d")
    assert lamella("resize", "d", "2G", "--capacity-only")["file_system"] == "untouched"
    assert ext4_size(checked(lamella, "d")) == 64 * MIB
    assert "file system grew" in lamella.run("resize", "d", "2G").stdout
    raw = checked(lamella, "d")
    assert ext4_size(raw) == 2 * GIB
    # All 16 groups, or each guest would write zeros over the new inode tables.
    assert tool("dumpe2fs", raw).count("ITABLE_ZEROED") == 16

    history = lamella("log", "d")
    for size in (2 * GIB, 2 * GIB + 8192):  # The second is too little for another group.
        assert lamella("resize", "d", size)["file_system"] == "fits"
    assert lamella("log", "d")[1:] == history[1:]
    lamella("create", "blank", "--size", "1M")
    assert "no ext4" in lamella.run("resize", "blank", "2M").stdout


def test_an_ext4_beneath_a_partition_table_is_left_alone(lamella):
    import_tree(lamella)
    lamella("fork", "img", "d")
    lamella.write("d", b"\x83" + bytes(59) + b"\x55\xaa", 450)
    assert lamella("resize", "d", "1G")["file_system"] == "absent"


def test_a_small_ext4_grows_beyond_its_reserved_descriptors(lamella, work):
    (work / "tree").mkdir()
    (work / "tree/file").write_text("kept")
    tool("mke2fs", "-q", "-t", "ext4", "-b", "4096", "-d", work / "tree", work / "in.raw", "8M")
    lamella("import", "in.raw", "img")
    lamella("create", "d", "--from", "img", "--size", "10G")
    raw = checked(lamella, "d")
    assert (ext4_size(raw), file_in(raw, "file")) == (10 * GIB, "kept")


def test_a_sound_ext4_that_cannot_grow_is_not_called_damaged(lamella, work):
    tool("mke2fs", "-q", "-t", "ext4", "-b", "1024", "-O", "^64bit", work / "in.raw", "8M")
    lamella("import", "in.raw", "img")
    message = lamella.refuses("create", "d", "--from", "img", "--size", "5T")
    assert "is sound" in message and "32 bits" in message and "e2fsck" not in message


def test_a_failure_changes_nothing(lamella, work):
    tool("mke2fs", "-q", "-t", "ext4", work / "in.raw", "16M")
    tool("debugfs", "-w", "-f", "-", work / "in.raw", input="clri <2>\nssv state 2\n")
    lamella("import", "in.raw", "img")
    lamella("fork", "img", "d")
    before = lamella.layer_files()
    message = lamella.refuses("create", "e", "--from", "img", "--size", "1G")
    assert "e2fsck" in message and "/dev/null" not in message
    assert "--capacity-only" in lamella.refuses("resize", "d", "1G")
    wait_until(lambda: lamella.layer_files() == before)
    assert lamella.names() == ["d", "img"]
    assert lamella("inspect", "d")["size_bytes"] == 16 * MIB
    assert lamella("create", "e", "--from", "img", "--size", "1G", "--capacity-only")


def test_an_interrupted_one_stops_and_leaves_nothing(lamella):
    import_tree(lamella)
    before, daemon = lamella.layer_files(), lamella("status")["pid"]

    def children():
        listing = ["ps", "-o", "comm=", "--ppid", str(daemon)]
        return subprocess.run(listing, capture_output=True, text=True).stdout

    with subprocess.Popen(lamella.command("create", "d", "--from", "img", "--size", "15T")) as cli:
        wait_until(lambda: "resize2fs" in children())
        cli.kill()
    wait_until(lambda: not children() and lamella.layer_files() == before)
    assert lamella.names() == ["img"]


@needs_fuse
@needs_loop
def test_an_unreplayed_journal_is_replayed_first(lamella, work):
    import_tree(lamella)
    lamella("fork", "img", "d")
    lamella("mount", "d", "dir", "--trusted")
    (work / "dir" / "new").write_text("new")
    with (work / "dir" / "hello").open():
        (work / "dir" / "hello").unlink()
        lamella("snapshot", "d@a")
    lamella("export", "d@a", "a.raw")
    assert "needs_recovery" in tool("dumpe2fs", "-h", work / "a.raw")
    lamella("create", "e", "--from", "d@a", "--size", "10G")
    raw = checked(lamella, "e")
    assert (ext4_size(raw), file_in(raw, "new")) == (10 * GIB, "new")


@pytest.mark.parametrize("has_landlock", [True, pytest.param(False, marks=needs_root)])
def test_a_resize2fs_that_was_taken_over_reaches_only_its_disk(
    lamella, work, monkeypatch, has_landlock
):
    victim, program = work / "victim", work / "bin" / "resize2fs"
    victim.write_text("secret\n")
    victim.chmod(0o600)
    work.chmod(0o755)
    program.parent.mkdir()
    attempts = {
        "read": f"read -r line <{victim}",
        "write": f"echo x >>{victim}",
        "signal": "kill -0 $PPID",
        "environment": "true </proc/$PPID/environ",
        "disk": 'true <>"$2"',
    }
    lines = [f"{{ {code}; }} 2>&- && printf '[{name}]'" for name, code in attempts.items()]
    program.write_text("\n".join(["#!/bin/sh", *lines, "echo; exit 1"]))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    if not has_landlock:
        lamella.run("status", preexec_fn=forbidding(LANDLOCK_CREATE_RULESET))
    import_tree(lamella)
    assert "([disk])" in lamella.refuses("create", "d", "--from", "img", "--size", "1G")
    assert victim.read_text() == "secret\n"
    program.unlink()
    assert lamella("create", "d", "--from", "img", "--size", "1G")["file_system"] == "grown"


@needs_root
def test_it_needs_no_privilege(work):
    nobody = Nobody(work)
    try:
        import_tree(nobody)
        nobody("create", "d", "--from", "img", "--size", "10G")
        assert ext4_size(checked(nobody, "d")) == 10 * GIB
    finally:
        nobody.close()
