"""Reads and changes a ref's files with other people's tools, to check Lamella's own against."""

import hashlib
import os
import re
import shutil
import stat
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from driver import MIB, tool

# With a mount every attribute is compared. debugfs can dump only some.
CAN_MOUNT = os.geteuid() == 0 and os.access("/dev/loop-control", os.W_OK)
ASPECTS = ("content", "mode", "owner", "mtime", "xattrs") if CAN_MOUNT else ("content", "mode")


def _content(path, info):
    if stat.S_ISREG(info.st_mode):
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha1").hexdigest()
    return os.readlink(path) if stat.S_ISLNK(info.st_mode) else info.st_rdev


def describe(top):
    """Each path, in bytes, with its attributes."""
    found, names, pending = {}, defaultdict(set), [b""]
    while pending:
        name = pending.pop()
        path = os.fsencode(top) + name
        info = os.lstat(path)
        if stat.S_ISDIR(info.st_mode):
            pending += [name + b"/" + child for child in os.listdir(path)]
        elif not CAN_MOUNT and stat.S_IFMT(info.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
            continue
        names[info.st_ino].add(name)
        keys = os.listxattr(path, follow_symlinks=False)
        facts = {
            "type": stat.S_IFMT(info.st_mode),
            "content": _content(path, info),
            "mode": info.st_mode & (0o7777 if CAN_MOUNT or name else 0),
            "owner": (info.st_uid, info.st_gid),
            "mtime": info.st_mtime_ns,
            "xattrs": {key: os.getxattr(path, key, follow_symlinks=False) for key in keys},
            "names": names[info.st_ino],
        }
        kept = facts if CAN_MOUNT else ("type", *ASPECTS)
        found[name or b"/"] = {key: facts[key] for key in kept}
    return found


def _dump(image, top):
    """rdump leaves out the setuid bits, and may pad the files that lie in their inodes."""
    tool("debugfs", "-R", f"rdump / {top}", image, errors="replace")
    entries = re.compile(rb"^/(\d+)/(\d+)/\d+/\d+/([^/]+)/(\d*)/$", re.MULTILINE)
    level = {2: os.fsencode(top)}
    while level:
        script = "".join(f"ls -p <{inode}>\n" for inode in level)
        said = tool("debugfs", "-f", "-", image, input=script, errors="surrogateescape")
        listings = os.fsencode(said).split(b"debugfs: ls -p <")[1:]
        parents, level = level.values(), {}
        for parent, listing in zip(parents, listings, strict=True):
            for inode, octal, name, size in entries.findall(listing):
                path, mode = parent + b"/" + name, int(octal, 8)
                if stat.S_ISDIR(mode) and name not in (b".", b".."):
                    level[int(inode)] = path
                elif stat.S_ISREG(mode):
                    os.chmod(path, 0o600)
                    os.truncate(path, int(size))
                else:
                    continue
                os.chmod(path, stat.S_IMODE(mode))


def tree_of(lamella, ref):
    """As the kernel sees it, or else e2fsprogs, after replaying the journal."""
    with tempfile.TemporaryDirectory(dir=lamella.work) as scratch:
        image, top = Path(scratch, "disk.raw"), Path(scratch, "top")
        lamella("export", ref, image)
        top.mkdir()
        if not CAN_MOUNT:
            tool("e2fsck", "-p", "-E", "journal_only", image)
            _dump(image, top)
            return describe(top)
        tool("mount", "-o", "loop,noatime,nodev,nosuid", image, top)
        try:
            return describe(top)
        finally:
            tool("umount", top)


def comparison(before, after):
    """Each path that differs, with "added", "removed", or the attributes that do."""
    found = dict.fromkeys(after.keys() - before.keys(), "added")
    found |= dict.fromkeys(before.keys() - after.keys(), "removed")
    for path in before.keys() & after.keys():
        was, now = before[path], after[path]
        what = [key for key in ASPECTS if was[key] != now[key]]
        if what or was["type"] != now["type"]:
            found[path] = what if was["type"] == now["type"] else ["type"]
    return found


def diff_files(lamella, before, after):
    """What `diff --files` says, in the form of comparison()."""
    return {
        bytes.fromhex(one.get("path_hex", one["path"].encode().hex())): one.get(
            "what", one["change"]
        )
        for one in lamella("diff", before, after, "--files")["changes"]
    }


def comparable(changes):
    """Without the attributes that comparison() does not look at."""
    seen = {
        path: what if isinstance(what, str) else [key for key in what if key in ("type", *ASPECTS)]
        for path, what in changes.items()
    }
    return {path: what for path, what in seen.items() if what}


def unpacked_by_umoci(work, *layers):
    layout, top = work / "layout", work / "unpacked"
    tool("umoci", "init", "--layout", layout)
    tool("umoci", "new", "--image", f"{layout}:t")
    for layer in layers:
        tool("umoci", "raw", "add-layer", "--image", f"{layout}:t", layer)
    rootless = [] if CAN_MOUNT else ["--rootless"]
    tool("umoci", "raw", "unpack", *rootless, "--image", f"{layout}:t", top, errors="replace")
    found = describe(top)
    shutil.rmtree(layout)
    shutil.rmtree(top)
    return found


def edit(lamella, disk, change):
    """Changes a disk through an export, and writes back just the blocks that differ.

    `change` is a script for debugfs, or a function of the export's path.
    """
    old, new = lamella.work / "old.raw", lamella.work / "new.raw"
    lamella("export", disk, old)
    tool("cp", "--sparse=always", old, new)
    if callable(change):
        change(new)
    else:
        program = shutil.which("debugfs", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
        done = subprocess.run(
            [program, "-w", "-f", "-", new],
            input=os.fsencode(change),
            capture_output=True,
            cwd=lamella.work,
        )
        assert done.stderr.count(b"\n") == 1, done.stderr  # Its version, and no complaint.
    with lamella.opened(disk) as handle, open(old, "rb") as was, open(new, "rb") as now:
        while chunk := now.read(MIB):
            start, stored = was.tell(), was.read(MIB)
            for at in range(0, len(chunk) if chunk != stored else 0, 4096):
                if chunk[at : at + 4096] != stored[at : at + 4096]:
                    handle.pwrite(chunk[at : at + 4096], start + at)
