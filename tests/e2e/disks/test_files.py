"""diff, cat, cp and the export formats, checked against the kernel, e2fsprogs, umoci and QEMU."""

import os
import random
import signal
import subprocess
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from driver import MIB, TIB, allocated, connected, processes, tool, wait_until
from file_trees import (
    comparable,
    comparison,
    describe,
    diff_files,
    edit,
    tree_of,
    unpacked_by_umoci,
)
from guests import busybox_tree, check_file_system, debian_tree, run_words, started

ODD_NAME = b"caf\xe9 \x1b[2J\xc2\x9b\n\\"
BIG = random.Random(1).randbytes(3 * MIB + 17)
# mke2fs's options for each way of storing files.
LAYOUTS = {
    "ext4": ["-t", "ext4", "-b", "4096"],
    "inline": ["-t", "ext4", "-b", "1024", "-O", "inline_data"],
    "ext3": ["-t", "ext3", "-b", "2048"],
}


def make_tree(top):
    for name in ("etc", "old/deep", "becomes-file", "links"):
        (top / name).mkdir(parents=True)
    small = "same mode owner mtime atime xattr gone moved old/deep/x becomes-file/x becomes-dir"
    for name in [*small.split(), "links/a", "links/pair", "links/lone"]:
        (top / name).write_text(name)
    (top / "etc/passwd").write_text("root:x:0:0::/:\nagent:x:70000:50::/:\n")
    (top / "etc/group").write_text("staff:x:60:\n")
    (top / "big").write_bytes(BIG)
    with open(top / "sparse", "wb") as file:
        for index in range(12):  # More extents than an inode holds.
            file.seek(index * MIB // 2)
            file.write(bytes([index + 1]) * 5000)
        file.truncate(8 * MIB)
    os.link(top / "links/a", top / "old-a")
    os.link(top / "links/pair", top / "links/split")
    (top / os.fsdecode(ODD_NAME)).write_text("odd")
    (top / "up").symlink_to("../../../etc")
    (top / "absolute").symlink_to("/up/" + "./" * 40 + "passwd")
    (top / "loop").symlink_to("loop")
    os.mkfifo(top / "fifo")
    return top


def import_with_mke2fs(lamella, tree, name, layout):
    image = lamella.work / "made.raw"
    tool("mke2fs", "-qF", *LAYOUTS[layout], "-d", tree, image, "32M")
    lamella("import", image, name)


@pytest.fixture
def base(lamella, work):
    """The image `base`, and the disk `d` made from it."""
    lamella("import", make_tree(work / "tree"), "base", "--size", "64M")
    lamella("create", "d", "--from", "base")


def test_plain_diff_lists_the_extents_that_differ(lamella):
    def extents(before, after):
        return [tuple(one.values()) for one in lamella("diff", before, after)["extents"]]

    lamella("create", "a", "--size", "8T")
    lamella.write("a", b"x" * 16384)
    lamella("fork", "a", "b")
    assert lamella.run("diff", "a", "b").stdout == ""
    lamella.write("a", b"y", 4 * TIB)
    with lamella.opened("b") as handle:
        handle.pwrite(b"z" * 4097, 0)
        handle.zero(4096, 12288)
        handle.zero(4096, MIB)
        assert extents("a", "b") == [(0, 8192, False), (12288, 4096, True), (4 * TIB, 4096, True)]
    assert extents("b", "a") == [(0, 8192, False), (12288, 4096, False), (4 * TIB, 4096, False)]
    assert lamella.run("diff", "a", "b").stdout.endswith("16 KiB in all\n")
    lamella("create", "small", "--size", "1M")
    assert extents("a", "small") == [(0, 16384, True), (4 * TIB, 4096, True)]


def test_plain_diff_is_blind_to_flattening(lamella):
    lamella("create", "d", "--size", "1M")
    with lamella.opened("d") as handle:
        for index in range(20):
            handle.pwrite(b"x", index * 8192)
            lamella("snapshot", f"d@{index}")
        wait_until(lambda: lamella("inspect", "d")["depth"] <= 16)
        for index in (3, 18):
            found = lamella("diff", f"d@{index}", "d")["extents"]
            assert [one["offset"] // 8192 for one in found] == list(range(index + 1, 20))


CHANGES = """sif mode mode 0104711
sif owner uid 70000
sif mtime mtime 20010101
sif atime atime 20010101
ea_set xattr user.note hello
rm gone
ln moved renamed
unlink moved
ln old new
unlink old
rm becomes-file/x
rmdir becomes-file
write tree/same becomes-file
rm becomes-dir
mkdir becomes-dir
symlink becomes-dir/link /nowhere
zap_block -f big -p 0x55 -o 100 -l 1 500
sif links/a gid 5
ln links/lone second
sif links/lone links_count 2
"""


@pytest.mark.parametrize("layout", ["imported", *LAYOUTS])
def test_diff_and_layer_match_the_trees(lamella, work, layout):
    tree = make_tree(work / "tree")
    if layout == "imported":
        lamella("import", tree, "base", "--size", "32M")
    else:
        import_with_mke2fs(lamella, tree, "base", layout)
    lamella("create", "d", "--from", "base")
    assert diff_files(lamella, "base", "d") == {}
    edit(lamella, "d", CHANGES)

    before, after = tree_of(lamella, "base"), tree_of(lamella, "d")
    found = diff_files(lamella, "base", "d")
    assert comparable(found) == comparison(before, after)
    assert comparable(diff_files(lamella, "d", "base")) == comparison(after, before)
    assert found[b"/big"] == ["content"] and found[b"/xattr"] == ["xattrs"]
    assert found[b"/old-a"] == found[b"/links/a"] == ["owner"]
    assert (found[b"/old/deep/x"], found[b"/new/deep/x"]) == ("removed", "added")
    assert not {b"/atime", b"/same", b"/links/lone"} & found.keys()

    lamella("export", "base", "base.tar", "--format", "oci-layer")
    lamella("export", "d", "layer.tar", "--format", "oci-layer", "--base", "base")
    assert unpacked_by_umoci(work, work / "base.tar", work / "layer.tar") == after
    with tarfile.open(work / "layer.tar") as layer:
        names = set(layer.getnames())
    assert {name for name in names if ".wh." in name} == {".wh.gone", ".wh.moved", ".wh.old"}
    assert not names & {"same", "sparse"}


def test_one_overwritten_block_is_found_through_an_extent_tree(lamella, base):
    edit(lamella, "d", "zap_block -f sparse -p 0x55 1408")
    assert lamella("diff", "base", "d")["changed_bytes"] <= 8192
    assert diff_files(lamella, "base", "d") == {b"/sparse": ["content"]}
    edit(lamella, "d", "zap_block -f sparse -p 12 1408")
    assert diff_files(lamella, "base", "d") == {}


@pytest.mark.parametrize("layout", ["imported", "inline"])
def test_diff_of_unrelated_file_systems(lamella, work, base, layout):
    tree = work / "tree"
    was = (tree / "links/pair").stat()
    (tree / "links/split").unlink()
    (tree / "links/split").write_text("links/pair")
    os.utime(tree / "links/split", ns=(was.st_atime_ns, was.st_mtime_ns))
    (tree / "0-first").write_text("moves every inode")
    (tree / "big").write_bytes(BIG[:-1] + b"!")
    if layout == "imported":
        lamella("import", tree, "other", "--size", "64M")
    else:
        import_with_mke2fs(lamella, tree, "other", layout)
    after = tree_of(lamella, "other")
    found = diff_files(lamella, "base", "other")
    assert comparable(found) == comparison(tree_of(lamella, "base"), after)
    assert "links" in found[b"/links/split"]
    lamella("export", "base", "base.tar", "--format", "oci-layer")
    lamella("export", "other", "layer.tar", "--format", "oci-layer", "--base", "base")
    assert unpacked_by_umoci(work, work / "base.tar", work / "layer.tar") == after


def test_odd_names_print_as_text_and_survive(lamella, work, base):
    (work / "tree" / os.fsdecode(ODD_NAME)).write_text("new")
    inner = "d:/" + os.fsdecode(ODD_NAME)
    (work / "plain").write_text("new")
    lamella("cp", "plain", inner)
    assert lamella.run("cat", inner).stdout == "new"
    assert "content" in diff_files(lamella, "base", "d")[b"/" + ODD_NAME]
    shown = r"/caf\xe9 \x1b[2J\xc2\x9b\x0a\\"
    assert lamella.run("diff", "base", "d", "--files").stdout == f"changed /\nchanged {shown}\n"
    assert shown in lamella.refuses("cat", inner + "/x")


def test_cat_resolves_inside_the_image(lamella, work, base):
    assert lamella.run("cat", "base:big", text=False).stdout == BIG
    assert lamella.run("cat", "d:/sparse", text=False).stdout == (work / "tree/sparse").read_bytes()
    for path in ("/absolute", "../../etc/passwd", "up/../up/passwd"):
        assert lamella.run("cat", f"d:{path}").stdout == (work / "tree/etc/passwd").read_text()
    for cause, path in (
        ("No such file", "up/hostname"),
        ("symbolic links", "loop"),
        ("Not a directory", "same/.."),
        ("not a regular file", "etc"),
        ("not a regular file", "fifo"),
    ):
        assert cause in lamella.refuses("cat", f"d:{path}")


def test_cp_out_copies_trees_and_grants_nothing(lamella, work, base):
    lamella("cp", "base:/", "out")
    copied, original = describe(work / "out"), describe(work / "tree")
    del copied[b"/lost+found"]
    assert copied == original
    assert allocated(work / "out/sparse") < MIB

    edit(lamella, "d", "sif mode mode 0106755\nsif mode uid 7\nmknod null c 1 3")
    assert lamella("cp", "d:/", "out")["skipped"] == 1
    info = (work / "out/mode").stat()
    assert (info.st_mode, info.st_uid) == (0o100755, os.geteuid())
    lamella("cp", "d:absolute", "out/etc")
    lamella("cp", "d:old/.", "out/etc")
    assert sorted(os.listdir(work / "out/etc")) == ["absolute", "deep", "group", "passwd"]


def rename_in_place(old, new):
    def change(image):
        data = image.read_bytes()
        assert data.count(old) == 1
        image.write_bytes(data.replace(old, new))

    return change


def test_cp_out_stays_inside_its_destination(lamella, work):
    outside, tree, out = work / "outside", work / "tree", work / "out"
    for directory in (outside, tree / "twin-b", out):
        directory.mkdir(parents=True)
    (outside / "victim").write_text("safe")
    for name in ("twin-b/victim", "..!outside!victim", "soft", "hard"):
        (tree / name).write_text("hostile")
    (tree / "twin-a").symlink_to(outside)
    tool("mke2fs", "-qt", "ext4", "-O", "^metadata_csum", "-d", tree, work / "made.raw", "8M")
    lamella("import", "made.raw", "base")
    lamella("fork", "base", "slash", "twins")
    edit(lamella, "slash", rename_in_place(b"..!outside!victim", b"../outside/victim"))
    edit(lamella, "twins", rename_in_place(b"twin-b", b"twin-a"))
    for disk in ("slash", "twins"):
        assert "invalid or repeated name" in lamella.refuses("cp", f"{disk}:/", "new")
        assert not (work / "new").exists()

    (out / "soft").symlink_to(outside / "victim")
    os.link(outside / "victim", out / "hard")
    (out / "twin-b").symlink_to(outside)
    assert "cannot write" in lamella.refuses("cp", "base:/", out)
    assert (out / "soft").read_text() == (out / "hard").read_text() == "hostile"
    assert {one.name: one.read_text() for one in outside.iterdir()} == {"victim": "safe"}

    lamella("fork", "base", "rooted")
    edit(lamella, "rooted", "mkdir x\nmkdir x/root\ncd x/root\nwrite tree/soft format")
    assert "Lamella's root" in lamella.refuses("cp", "rooted:/x/.", work)


@pytest.mark.parametrize("layout", ["imported", "inline"])
def test_cp_in_makes_a_sound_file_system(lamella, work, base, layout):
    tree = work / "tree"
    if layout != "imported":
        import_with_mke2fs(lamella, tree, "other", layout)
        lamella("rm", "d")
        lamella("create", "d", "--from", "other")
    (tree / "many").mkdir()
    for index in range(1200):
        (tree / "many" / f"{index:0100}").touch()
    for _ in range(2):  # The second time replaces every file.
        lamella("cp", "tree/.", "d:/up/copy", "--chown", "agent:staff")
    lamella("cp", "tree/same", "d:big", "--chown", "agent")
    lamella("cp", "tree/same", "d:links/a", "--chown", "7:8")
    lamella("cp", "tree/old", "d:up")

    image = check_file_system(lamella, "d")
    after = tree_of(lamella, "d")
    for path, facts in describe(tree).items():
        copy = after[b"/etc/copy" + path.rstrip(b"/")]
        compared = facts.keys() - {"owner", "names"} if path != b"/" else {"type"}
        assert {key: copy[key] for key in compared} == {key: facts[key] for key in compared}
        assert len(copy.get("names", ())) == len(facts.get("names", ()))
    for path, owner in (
        ("etc/copy/up", "User: 70000 Group: 60"),
        ("big", "User: 70000 Group: 50"),
        ("links/a", "User: 7 Group: 8"),
        ("etc/old/deep/x", "User: 0 Group: 0"),
    ):
        assert owner in " ".join(tool("debugfs", "-R", f"stat {path}", image).split())
    assert [lamella.run("cat", f"d:{path}").stdout for path in ("big", "old-a")] == [
        "same",
        "links/a",
    ]


def test_a_failed_cp_in_changes_nothing(lamella, work, base):
    (work / "huge").write_bytes(BIG * 22)
    layers = lamella.layer_files()
    for cause, *words in (
        ("no space left", "huge", "d:/big"),
        ("No such file", "tree/same", "d:/missing/x"),
        ("No such file", "tree/same", "d:/missing/"),
        ("No such file", "missing", "d:/"),
        ("Not a directory", "tree/etc", "d:/same"),
        ("has no 'nobody'", "tree/same", "d:/", "--chown", "nobody"),
        ("'base' is", "tree/same", "base:/"),
        ("one side", "tree/same", "copy"),
        ("one side", "base:same", "d:/"),
        ("--chown", "base:same", "copy", "--chown", "0"),
    ):
        assert cause in lamella.refuses("cp", *words)
    assert lamella("diff", "base", "d")["extents"] == []
    wait_until(lambda: lamella.layer_files() == layers)
    lamella.attach_nbd("d")
    assert "lamella detach d" in lamella.refuses("cp", "tree/same", "d:/")


def test_cp_in_counts_against_the_disks_limit(lamella, work, base):
    lamella("fork", "base", "limited")
    lamella("limit", "limited", "--host-bytes", "3M")
    (work / "big").write_bytes(random.Random(1).randbytes(2 * MIB))
    lamella("cp", "big", "limited:/one")
    used = lamella("limit", "limited")["used_bytes"]
    assert used >= 2 * MIB
    assert "past its limit" in lamella.refuses("cp", "big", "limited:/two")
    assert "No such file" in lamella.refuses("cat", "limited:/two")
    assert lamella("limit", "limited")["used_bytes"] == used


def test_cp_in_reaches_one_directory_by_two_paths(lamella, work, base):
    edit(lamella, "d", "symlink etc/X11 .")
    (work / "new/X11").mkdir(parents=True)
    for name in ("X11/later", "later"):
        (work / "new" / name).write_text(name)
    lamella("cp", "new/.", "d:/etc")
    check_file_system(lamella, "d")
    assert lamella.run("diff", "base", "d", "--files").stdout.count("/etc/later") == 1
    assert lamella.run("cat", "d:/etc/later").stdout == "later"


def test_cp_in_refuses_a_file_system_that_was_left_unclean(lamella, base):
    edit(lamella, "d", "set_super_value state 0")
    assert "not unmounted cleanly" in lamella.refuses("cp", "tree/same", "d:/new")


def test_tar_and_qcow2(lamella, work, base):
    lamella("export", "d", "all.tar", "--format", "tar")
    assert (work / "all.tar").stat().st_size < len(BIG) + MIB
    (work / "out").mkdir()
    tool("tar", "-xpf", work / "all.tar", "-C", work / "out")
    assert describe(work / "out") == tree_of(lamella, "d")

    lamella("create", "huge", "--from", "base")
    with connected(lamella.attach_nbd("huge")) as handle:
        handle.pwrite(b"unflushed", 60 * MIB)
        assert lamella("export", "huge", "out.qcow2", "--format", "qcow2")["file_bytes"] < 8 * MIB
    lamella("export", "huge", "out.raw")
    tool("qemu-img", "check", "-f", "qcow2", work / "out.qcow2")
    tool("qemu-img", "compare", "-f", "qcow2", "-F", "raw", work / "out.qcow2", work / "out.raw")

    edit(lamella, "d", "write tree/same .wh.same")
    assert "whiteout" in lamella.refuses("export", "d", "x", "--format", "oci-layer")
    assert "export format" in lamella.refuses("export", "d", "x", "--format", "zip")
    assert "--base" in lamella.refuses("export", "d", "x", "--base", "base")
    assert not (work / "x").exists()


@pytest.mark.parametrize("journal", ["", "-c -v 2", "-c -v 3"])
def test_committed_transactions_are_replayed(lamella, work, journal):
    (work / "tree").mkdir()
    (work / "tree/file").write_bytes(b"-" * 4 * 4096)
    features = "metadata_csum" if journal else "^metadata_csum,^64bit"
    image = work / "made.raw"
    tool("mke2fs", "-q", *LAYOUTS["ext4"], "-O", features, "-d", work / "tree", image, "16M")
    blocks = tool("debugfs", "-R", "blocks file", image).split()
    lamella("import", image, "base")
    lamella("create", "d", "--from", "base")
    magic = bytes.fromhex("c03b3998") * 1024
    (work / "first").write_bytes(b"1" * 4096 + magic + b"1" * 4096)
    (work / "later").write_bytes(b"2" * 4096)
    edit(
        lamella,
        "d",
        f"jo {journal}\njw -b {','.join(blocks[:3])} first\njw -b {blocks[0]} later\n"
        f"jw -r {blocks[2]}\njw -b {blocks[3]} -c later\njc\n",
    )
    replayed = b"2" * 4096 + magic + b"-" * 8192
    assert lamella.run("cat", "d:file", text=False).stdout == replayed
    assert diff_files(lamella, "base", "d") == {b"/file": ["content"]}
    lamella("cp", "later", "d:/")
    check_file_system(lamella, "d")
    assert lamella.run("cat", "d:file", text=False).stdout == replayed


def readers_of(ref):
    return (
        ("diff", "base", ref, "--files"),
        ("cp", f"{ref}:/", "out"),
        ("export", ref, "out", "--format", "tar"),
    )


def test_an_export_is_what_its_name_says(lamella, work, base):
    assert lamella("export", "d", "d.tar")["format"] == "tar"
    assert tarfile.is_tarfile(work / "d.tar")
    assert lamella("export", "d", "d.QCOW2")["format"] == "qcow2"
    assert (work / "d.QCOW2").read_bytes()[:3] == b"QFI"
    for name in ("d.tar.gz", "d.vmdk"):
        assert "--format" in lamella.refuses("export", "d", name)
        assert not (work / name).exists()
    assert lamella("export", "d", "d.tar", "--format", "raw")["size_bytes"] == 64 * MIB


def test_a_disk_without_ext4_says_so(lamella, base):
    lamella("create", "blank", "--size", "1G")
    lamella("create", "tiny", "--size", "512")
    lamella.write("d", b"\x83" + bytes(59) + b"\x55\xaa", 450)  # A partition table.
    others = [("cat", "tiny:x"), ("cp", "tree", "blank:/"), ("cp", "tree", "d:/")]
    for words in (*readers_of("blank"), *others):
        assert "holds no ext4" in lamella.refuses(*words)


def test_damage_is_one_clear_error(lamella, work, base):
    for cause, script in (
        ("loop", "ln /old /old/deep/back"),
        ("checksum", "zap_block -f old -p 0x55 -o 40 -l 1 0"),
        ("no valid file", "sif same mode 0"),
        ("beyond the disk", "sif same block[5] 4000000000"),
        ("larger than its disk", "ssv blocks_count 30000"),
        ("journal", "zap_block -f <8> 0\nfeature needs_recovery"),
    ):
        lamella("create", "bad", "--from", "base")
        edit(lamella, "bad", script)
        for words in readers_of("bad"):
            message = lamella.refuses(*words)
            assert "is damaged" in message and cause in message
            assert not (work / "out").exists()
        lamella("rm", "bad")


def test_random_damage_never_harms_the_daemon(lamella, work):
    image = work / "made.raw"
    options = ["-t", "ext4", "-b", "1024", "-N", "64", "-O", "^metadata_csum,^has_journal"]
    tool("mke2fs", "-q", *options, "-d", make_tree(work / "tree"), image, "8M")
    lamella("import", image, "base")
    daemon = lamella("status")["pid"]
    head = image.read_bytes()[: 128 * 1024]
    used = [at for at in range(2048, len(head)) if head[at] not in (0, 255)]
    chance, refusals = random.Random(2), 0
    for index in range(12):
        damaged = bytearray(head)
        for at in chance.sample(used, 1 + 4 * index):
            damaged[at] = chance.randrange(256)
        lamella("create", f"d{index}", "--from", "base")
        lamella.write(f"d{index}", damaged)
        for words in (("diff", "base", f"d{index}", "--files"), ("cp", "tree/old", f"d{index}:/")):
            done = lamella.run(*words)
            assert (done.returncode, done.stderr.count("\n")) in ((0, 0), (1, 1)), done.stderr
            refusals += done.returncode
    assert refusals > 0 and lamella("status")["pid"] == daemon


@contextmanager
def stalled_reader(lamella):
    """A cat whose output nobody takes, and the pid of the process that parses for it."""
    daemon = lamella("status")["pid"]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(lamella.command("cat", "d:big"), **pipes) as cat:
        assert cat.stdout.read(1)
        yield cat, processes("--exact", "--parent", daemon, "lamella-files")[-1]


def test_the_file_sets_the_parsers_timeout(lamella):
    lamella.root.mkdir(mode=0o700, exist_ok=True)
    (lamella.root / "lamella.conf").write_text("files_timeout = 2s\n")
    lamella("import", make_tree(lamella.work / "tree"), "d")
    with stalled_reader(lamella) as (cat, reader):
        os.kill(reader, signal.SIGSTOP)
        assert b"got no further for 2 s" in cat.communicate()[1]


def test_the_parser_is_confined_and_its_end_is_an_error(lamella, monkeypatch):
    monkeypatch.setenv("LAMELLA_FILES_TIMEOUT", "2")
    lamella("import", make_tree(lamella.work / "tree"), "d")
    for number, outcome in ((signal.SIGKILL, b"crashed"), (signal.SIGSTOP, b"got no further")):
        with stalled_reader(lamella) as (cat, reader):
            process = Path(f"/proc/{reader}")
            assert "Seccomp:\t2" in (process / "status").read_text()
            assert (process / "environ").read_text() == ""
            for fd in (process / "fd").iterdir():
                is_file = os.readlink(fd).startswith(str(lamella.root))
                assert not (is_file and fd.lstat().st_mode & 0o200)
            os.kill(reader, number)
            errors = cat.communicate()[1]
        assert cat.returncode == 1 and outcome in errors and errors.count(b"\n") == 1
    with stalled_reader(lamella) as (cat, reader):
        cat.kill()
    wait_until(lambda: not Path(f"/proc/{reader}").exists())


def build_package(work):
    top = busybox_tree(work / "package" / "opt").parent
    (top / "DEBIAN").mkdir()
    (top / "DEBIAN/control").write_text(
        "Package: probe\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: probe\n"
    )
    (top / "DEBIAN/postinst").write_text(
        "#!/bin/sh -e\nrm -r /usr/share/doc/apt\nmv /usr/share/doc/dpkg /opt\n"
        "chmod u+s /bin/tar\nchown 70000 /etc/motd\nln /bin/sed /opt/sed\necho 1 >>/etc/issue\n"
    )
    (top / "DEBIAN/postinst").chmod(0o755)
    tool("dpkg-deb", "--root-owner-group", "-Znone", "--build", top, work / "probe.deb")
    return work / "probe.deb"


@pytest.mark.guest
def test_a_package_installed_by_a_running_guest(lamella, work):
    lamella("import", debian_tree(), "debian", "--root-owner")
    lamella("create", "d", "--from", "debian")
    lamella("cp", build_package(work), "d:/tmp")
    lamella("snapshot", "d@before")
    # The fsync commits the journal, but leaves the metadata in it.
    script = """apt-get install -y /tmp/probe.deb >/dev/null; sync
        echo last >/opt/last; sync /opt/last; echo ready; read -r _"""
    with started(lamella.command(*run_words("d", script))) as guest:
        assert guest.line() == "ready"
        lamella("snapshot", "d@running", "--no-sync")
        assert lamella.run("cat", "d:/opt/last", "--no-sync").stdout == "last\n"
        guest.proceed()
        assert guest.wait() == 0

    lamella("export", "d@running", "running.raw")
    assert "needs_recovery" in tool("dumpe2fs", "-h", work / "running.raw")
    assert tool("debugfs", "-c", "-R", "cat /opt/last", work / "running.raw") == ""

    before, after = tree_of(lamella, "d@before"), tree_of(lamella, "d@running")
    # The mount points that init has made for the running guest are not the guest's changes.
    for path in after.keys() - before.keys():
        if path in (b"/dev", b"/etc/hosts") or path.startswith(b"/usr/lib/modules"):
            del after[path]
    found = diff_files(lamella, "d@before", "d@running")
    assert comparable(found) == comparison(before, after)
    assert (found[b"/opt/bin/busybox"], found[b"/usr/share/doc/apt"]) == ("added", "removed")
    assert diff_files(lamella, "d@running", "d") == {}

    lamella("export", "d@before", "base.tar", "--format", "oci-layer")
    lamella("export", "d@running", "layer.tar", "--format", "oci-layer", "--base", "d@before")
    assert unpacked_by_umoci(work, work / "base.tar", work / "layer.tar") == after

    lamella("fork", "d@running", "copy")
    lamella("cp", "probe.deb", "copy:/opt")
    check_file_system(lamella, "copy")
    assert diff_files(lamella, "d@running", "copy").keys() == {b"/opt", b"/opt/probe.deb"}
