"""Root file systems to boot, and a handle on a guest that is running."""

import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from driver import BUILD, REPO, processes, tool

# Under nested emulation (nested.py) everything is several times slower again.
PATIENCE = 900 if "LAMELLA_NESTED_ROOT" in os.environ else 600


def debian_tree():
    tree = BUILD / "debian-tree"
    tool(REPO / "scripts" / "debian-tree.sh", tree)
    return tree


def busybox_tree(path):
    """One static program and its links: no /proc, /dev or /etc."""
    (path / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), path / "bin")
    for applet in set(tool("busybox", "--list").split()) - {"busybox"}:
        (path / "bin" / applet).symlink_to("busybox")
    return path


def kernel_cache():
    return Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "lamella"


def run_words(ref, script, *flags):
    """Guests have no network unless a test is about it."""
    return ["run", ref, "--net", "none", *flags, "--", "sh", "-ec", script]


def qemu_version():
    """The major version of the QEMU on the PATH."""
    return int(re.search(r"version (\d+)", tool("qemu-system-x86_64", "--version"))[1])


def put_qemu_first(lamella, script):
    """Returns an environment in which a shell script stands in for QEMU, which it has as $QEMU."""
    wrapper = lamella.work / "bin" / "qemu-system-x86_64"
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f"#!/bin/sh\nQEMU={shutil.which(wrapper.name)}\n{script}\n")
    wrapper.chmod(0o755)
    return os.environ | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}


def check_file_system(lamella, ref):
    """Returns an export of the ref, which must be cleanly unmounted and sound."""
    image = lamella.work / "export.img"
    lamella("export", ref, image)
    tool("e2fsck", "-fn", image)
    assert "needs_recovery" not in tool("dumpe2fs", "-h", image)
    return image


class Guest(subprocess.Popen):
    def line(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.decode().rstrip("\n")

    def proceed(self):
        """Lets the script past its next `read`."""
        self.stdin.write(b"\n")
        self.stdin.flush()

    def qemu_pid(self):
        return processes("--parent", self.pid, "^qemu")[0]


@contextmanager
def started(command, patience=PATIENCE, **options):
    """A run in the background, killed if it outlives the block or our patience."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Guest(command, **(pipes | options)) as guest:
        watchdog = threading.Timer(patience, guest.kill)
        watchdog.start()
        try:
            yield guest
        finally:
            watchdog.cancel()
            guest.kill()


def detach_words(ref, *flags):
    return ["run", ref, "--detach", "--net", "none", "--memory", "128M", *flags]


def shell(lamella, disk, script, *flags):
    """Runs a script in a detached guest. It must succeed."""
    done = lamella.run("exec", disk, *flags, "--", "sh", "-ec", script)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def guest_files(lamella):
    return sorted(path.name for path in lamella.root.glob("run/[gmw]*") if path.name != "mounted")


def layers_of(lamella):
    """Not their files, since a layer gets its checksums in the background."""
    return sorted({Path(name).stem for name in lamella.layer_files()})
