"""What the tests of FUSE files, mounts and growing share."""

import ctypes
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from driver import BUILD, Lamella, tool, wait_until

NOBODY = 65534
CLONE_NEWNS = 0x20000

needs_fuse = pytest.mark.skipif(
    not os.access("/dev/fuse", os.R_OK | os.W_OK), reason="this user cannot open /dev/fuse"
)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")
needs_loop = pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/dev/loop-control"),
    reason="it takes root and loop devices",
)


def pytest_configure():
    """Gives each process that runs tests a mount namespace of its own, where it may mount at all.

    A namespace starts with a copy of its maker's mounts. One made by another test would keep our
    file system alive through an unmount, and the next mount would get the old one back.
    """
    if ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0:
        # It fails in a chroot, whose mounts then stay as they are.
        subprocess.run(["mount", "--make-rslave", "/"], capture_output=True)


def traces(work):
    """The mounts and loop devices that lie under a directory."""
    lines = Path("/proc/self/mounts").read_text().splitlines()
    for device in Path("/sys/block").glob("loop*"):
        with suppress(OSError):  # It has no file, or another test has just detached it.
            lines.append((device / "loop/backing_file").read_text())
    return [line for line in lines if str(work) in line]


def import_tree(lamella, size="64M"):
    """Makes the image img, which holds /hello."""
    tree = lamella.work / "tree"
    tree.mkdir()
    (tree / "hello").write_text("hello")
    lamella("import", tree, "img", "--size", size)


def ext4_size(path):
    header = tool("dumpe2fs", "-h", path)
    count, size = (int(re.search(rf"Block {key}: +(\d+)", header)[1]) for key in ("count", "size"))
    return count * size


def file_in(path, name):
    return tool("debugfs", "-R", f"cat {name}", path)


def exported_file(lamella, ref, name):
    """Also requires a sound file system."""
    lamella("export", ref, "out.raw")
    tool("e2fsck", "-fn", lamella.work / "out.raw")
    return file_in(lamella.work / "out.raw", name)


def servers_of(lamella):
    """The pids of lamella-mount and of its fuse2fs, for a root with one mount."""
    relay = int(tool("pgrep", "--full", f"lamella-mount serve {lamella.root}/"))
    return relay, int(tool("pgrep", "--parent", relay))


@pytest.fixture(
    params=[
        pytest.param([], id="confined", marks=needs_root),
        pytest.param(["--trusted"], id="trusted", marks=needs_loop),
    ]
)
def flags(request):
    """The flags for each way in which root can mount."""
    return request.param


@pytest.fixture
def mounted(lamella, work, flags):
    """The directory of the disk d."""
    import_tree(lamella)
    lamella("fork", "img", "d")
    (work / "job").mkdir()
    lamella("mount", "d", "job/my dir/", *flags)
    yield work / "job/my dir"
    lamella.close()
    wait_until(lambda: traces(work) == [])


class Nobody(Lamella):
    """Runs copies of the programs as an unprivileged user."""

    PREFIX = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")

    def __init__(self, work):
        super().__init__(work)
        for program in ("lamella", "lamella-daemon", "lamella-mount", "lamella-worker"):
            shutil.copy(BUILD / program, work)
        os.chown(work, NOBODY, NOBODY)

    def command(self, *words):
        return [*self.PREFIX, str(self.work / "lamella"), *super().command(*words)[1:]]

    def can_use_fuse(self):
        return subprocess.run([*self.PREFIX, "test", "-w", "/dev/fuse"]).returncode == 0
