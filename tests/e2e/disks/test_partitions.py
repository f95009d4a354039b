"""Disks with a GPT or an MBR, as cloud images have, checked with sfdisk and e2fsprogs."""

import json
import shutil
import struct

import pytest
from driver import GIB, MIB, forbidding_tmpfile, tool
from guests import busybox_tree, shell
from mounting import needs_fuse

# For sfdisk. In each, a larger partition without /etc comes before the root.
TABLES = {
    "gpt": "label: gpt\n2: start=1M, size=1M\n3: start=2M, size=40M\n1: start=42M, size=32M\n",
    "mbr": "label: dos\n1: start=2M, size=40M\n2: start=42M, size=32M\n",
    "logical": "label: dos\n1: start=1M, size=73M, type=E\n5: start=2M, size=38M\n6: start=42M\n",
}
ROOT_AT = 42 * MIB


def import_cloud_image(lamella, table, tree=None, journal=""):
    """Makes the image img and its disk d. `journal` is a script for debugfs."""
    work = lamella.work
    tree = tree or work / "tree"
    (tree / "etc").mkdir(parents=True)
    (tree / "etc/marker").write_text("root")
    with open(work / "cloud.raw", "wb") as file:
        file.truncate(80 * MIB)
    tool("sfdisk", work / "cloud.raw", input=table)
    tool("mke2fs", "-qF", "-t", "ext4", "-E", f"offset={2 * MIB}", work / "cloud.raw", "38M")
    tool("mke2fs", "-qF", "-t", "ext4", "-b", "4096", "-d", tree, work / "root.raw", "32M")
    if journal:
        tool("debugfs", "-w", "-f", "-", "root.raw", input=journal, cwd=work)
    with open(work / "cloud.raw", "r+b") as file:
        file.seek(ROOT_AT)
        file.write((work / "root.raw").read_bytes())
    lamella("import", "cloud.raw", "img")
    lamella("fork", "img", "d")


def checked(lamella, ref):
    """Returns the root for e2fsprogs, and its size in the table. All else must be untouched."""
    raw = lamella.work / "out.raw"
    lamella("export", ref, raw)
    assert "No errors detected" in tool("sfdisk", "--verify", raw)
    tool("cmp", "-i", 2 * MIB, "-n", 38 * MIB, raw, lamella.work / "cloud.raw")
    root = f"{raw}?offset={ROOT_AT}"
    assert "skipping journal recovery" not in tool("e2fsck", "-fn", root)
    partitions = json.loads(tool("sfdisk", "--json", raw))["partitiontable"]["partitions"]
    return root, next(one["size"] * 512 for one in partitions if one["start"] * 512 == ROOT_AT)


@pytest.mark.parametrize("table", TABLES)
def test_files_and_growth_find_the_root(lamella, work, table):
    import_cloud_image(lamella, TABLES[table])
    assert lamella.run("cat", "img:/etc/marker").stdout == "root"
    (work / "note").write_text("note\n" * 2000)
    lamella("cp", "note", "d:/etc")
    assert tool("debugfs", "-R", "cat /etc/note", checked(lamella, "d")[0]) == "note\n" * 2000

    assert lamella("resize", "d", "1G")["file_system"] == "grown"
    root, size = checked(lamella, "d")
    assert GIB - ROOT_AT - MIB <= size <= GIB - ROOT_AT
    facts = tool("debugfs", "-R", "stats -h", root)
    assert f" {size // 4096}\n" in facts.partition("Block count:")[2][:30]
    assert lamella("resize", "d", "1G")["file_system"] == "fits"
    changes = lamella("diff", "img", "d", "--files")["changes"]
    assert [one["path"] for one in changes if one["path"] != "/etc"] == ["/etc/note"]

    # Only a data block changes, so its place must be counted from the partition's start.
    lamella("snapshot", "d@a")
    lamella.write(
        "d", b"ROOT", ROOT_AT + 4096 * int(tool("debugfs", "-R", "bmap etc/marker 0", root))
    )
    assert lamella.run("diff", "d@a", "d", "--files").stdout == "changed /etc/marker\n"
    # The same files in another place are the same files.
    lamella("import", "root.raw", "bare")
    assert lamella("diff", "bare", "img", "--files")["changes"] == []


def test_a_root_that_cannot_grow_says_why(lamella):
    import_cloud_image(lamella, TABLES["mbr"] + "3: start=74M, type=S\n")
    assert "partition 3 lies between" in lamella.refuses("resize", "d", "1G")
    assert "only 2 TiB" in lamella.refuses("resize", "d", "3T")
    assert lamella("resize", "d", "80M")["file_system"] == "fits"
    lamella("resize", "d", "1G", "--capacity-only")
    assert lamella.run("cat", "d:/etc/marker").stdout == "root"


def test_growth_keeps_the_boot_flag_and_names_a_damaged_gpt(lamella):
    import_cloud_image(lamella, TABLES["gpt"])
    first_sector = bytearray(lamella.read("d", 512))
    first_sector[446] = 0x80
    lamella.write("d", bytes(first_sector), 0)
    lamella("resize", "d", "100M")
    assert lamella.read("d", 512)[446] == 0x80
    checked(lamella, "d")
    lamella.write("d", bytes(512), 512)
    assert "its GPT is damaged; repair" in lamella.refuses("resize", "d", "200M")
    assert lamella.run("cat", "d:/etc/marker").stdout == "root"
    # A hybrid MBR lists the root too, and may have the protective entry in any place.
    root = struct.pack("<4xB3xII", 0x83, ROOT_AT // 512, 32 * MIB // 512)
    first_sector[446:478] = root + struct.pack("<4xB3xII", 0xEE, 1, 2047)
    lamella.write("d", bytes(first_sector), 0)
    assert "its GPT is damaged; repair" in lamella.refuses("resize", "d", "200M")


@needs_fuse
def test_mount_replays_the_roots_journal(lamella, work, flags):
    (work / "block").write_bytes(b"jrnl".ljust(4096, b"\0"))
    (work / "tree/etc").mkdir(parents=True)
    (work / "tree/etc/marker").write_text("root")
    tool("mke2fs", "-qF", "-t", "ext4", "-b", "4096", "-d", "tree", "root.raw", "32M", cwd=work)
    block = int(tool("debugfs", "-R", "bmap etc/marker 0", work / "root.raw"))
    shutil.rmtree(work / "tree")
    import_cloud_image(lamella, TABLES["gpt"], journal=f"jo\njw -b {block} block\njc\n")
    for ref in ("img", "d"):
        lamella("mount", ref, "dir", *flags)
        assert (work / "dir/etc/marker").read_text() == "jrnl"
        if ref == "d":
            (work / "dir/new").write_text("new")
            lamella("snapshot", "d@mounted")
        lamella("umount", "dir")
    assert lamella.run("cat", "d@mounted:/new").stdout == "new"
    assert tool("debugfs", "-R", "cat /new", checked(lamella, "d")[0]) == "new"


@pytest.mark.guest
def test_a_guest_runs_on_the_root(lamella, work):
    # To spare a boot, this also shows that nothing on the way needs O_TMPFILE.
    lamella.run("status", preexec_fn=forbidding_tmpfile())
    import_cloud_image(lamella, TABLES["gpt"], busybox_tree(work / "tree"))
    lamella("resize", "d", "200M")
    lamella("run", "d", "--detach", "--net", "none", "--memory", "128M", "--volume", "img:/img")
    assert shell(lamella, "d", "cat /etc/marker /img/etc/marker; echo new >/new") == "rootroot"
    assert lamella("resize", "d", "300M")["file_system"] == "attached"
    lamella("checkpoint", "d@warm")
    lamella("stop", "d")
    assert lamella.run("cat", "d:/new").stdout == "new\n"
    assert lamella("resize", "d", "300M")["file_system"] == "grown"
    assert checked(lamella, "d")[1] > 250 * MIB
