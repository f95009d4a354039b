"""Runs the lamella program on a root of its own."""

import ctypes
import fcntl
import json
import os
import signal
import sqlite3
import struct
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import nbd

REPO = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("LAMELLA_BUILD", REPO / "build")).resolve()
# For every attach that names none.
ENGINE = os.environ.get("LAMELLA_TEST_ENGINE")
KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
CRASH_MARKS = ("Sanitizer", "runtime error:", "internal error", "terminate called", "lock order")
# The programs that the tests start inherit this.
os.environ["LAMELLA_CHECK_LOCKS"] = "1"
# No test may ask a real metadata service for credentials. Add this to any environment that does not
# start from ours.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(NO_METADATA)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return False
    # The first thread is a zombie before the last has closed the files and freed the locks.
    return fields[0] != "Z" or int(fields[17]) > 1


def processes(*words):
    """The pids that pgrep finds. A glob over /proc would fail whenever a process ends under it."""
    done = subprocess.run(["pgrep", *map(str, words)], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    return [int(pid) for pid in done.stdout.split()]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


def allocated(path):
    """Bytes of host space under a path."""
    files = [path] if path.is_file() else [one for one in path.rglob("*") if one.is_file()]
    return sum(one.stat().st_blocks * 512 for one in files)


def tool(*words, **options):
    """Runs another program, which must succeed, and returns its output."""
    env = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    done = subprocess.run(
        [str(word) for word in words], capture_output=True, text=True, env=env, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def forbidding(call):
    """A preexec_fn after which that system call fails with EPERM, as in some containers."""
    return filtering([(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50001)])


def forbidding_tmpfile():
    """A preexec_fn after which O_TMPFILE fails with EOPNOTSUPP, as on an older OverlayFS."""
    openat = {"x86_64": 257, "aarch64": 56}[os.uname().machine]
    is_tmpfile = [(0x20, 0, 0, 32), (0x45, 0, 1, os.O_TMPFILE & ~os.O_DIRECTORY)]
    return filtering([(0x20, 0, 0, 0), (0x15, 0, 3, openat), *is_tmpfile, (6, 0, 0, 0x5005F)])


def filtering(refusals):
    """A preexec_fn that enters a seccomp filter, which allows whatever gets past these rules."""

    def forbid():
        rules = [*refusals, (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        libc = ctypes.CDLL(None)
        no_new_privileges, set_filter = 38, 22
        assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
        assert libc.prctl(set_filter, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0

    return forbid


def is_unlocked(file):
    with suppress(BlockingIOError, PermissionError):
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def connected(socket):
    handle = nbd.NBD()
    handle.add_meta_context("base:allocation")
    handle.connect_unix(str(socket))
    try:
        yield handle
    finally:
        if handle.aio_is_ready():
            with suppress(nbd.Error):  # The test may have killed the server.
                handle.shutdown()


class Lamella:
    def __init__(self, work, root=None):
        self.work = work
        self.root = root or work / "root"

    def command(self, *words):
        if ENGINE and "attach" in words and not {"--engine", "complete"} & set(words):
            words = (*words, "--engine", ENGINE)
        return [str(BUILD / "lamella"), "--root", str(self.root), *map(str, words)]

    def run(self, *words, **options):
        """Returns the finished process, whatever its status."""
        options = {"capture_output": True, "text": True, "timeout": 600, "cwd": self.work} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run(self.command(*words), **options)

    def __call__(self, *words):
        """Must succeed. Returns its JSON, or a list if it printed several lines."""
        done = self.run("--json", *words)
        assert done.returncode == 0, done.stderr
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        return lines[0] if len(lines) == 1 else lines

    def refuses(self, *words, **options):
        """Must fail with one line that gives a cause and a next step. Returns the line."""
        done = self.run(*words, **options)
        assert done.returncode in (1, 2), done.stdout + done.stderr
        assert done.stdout == ""
        assert done.stderr.count("\n") == 1 and "; " in done.stderr, done.stderr
        return done.stderr

    def names(self):
        return [one["name"] for one in self("ls")]

    def layer_files(self):
        """Without a layer's checksums, which come in the background, unless they are strays."""
        names = {path.name for path in (self.root / "layers").iterdir()}
        layers = [name.removesuffix(".data") for name in names if name.endswith(".data")]
        return sorted(names - {layer + kind for layer in layers for kind in (".sums", ".hash")})

    @contextmanager
    def editing_catalog(self):
        """A connection to the catalog. Its changes would count as damage without the VACUUM."""
        with closing(sqlite3.connect(self.root / "catalog.db", timeout=60)) as catalog:
            with catalog:
                yield catalog
            catalog.execute("VACUUM")

    def attach_nbd(self, ref, *flags):
        socket = self.work / f"{ref}.sock"
        self("attach", ref, "--nbd", socket, *flags)
        return socket

    @contextmanager
    def opened(self, ref):
        """An NBD handle on a ref that is attached for just that long."""
        socket = self.attach_nbd(ref)
        with connected(socket) as handle:
            yield handle
        self("detach", ref)

    def write(self, disk, data, offset=0):
        with self.opened(disk) as handle:
            handle.pwrite(data, offset)

    def read(self, ref, length, offset=0):
        with self.opened(ref) as handle:
            return bytes(handle.pread(length, offset))

    def close(self):
        self.run("shutdown", "--force")
        # That does not wait for a daemon that was ending already, or that has reported a loss.
        with suppress(OSError), open(self.root / "run/daemon.lock", "rb") as lock:
            wait_until(lambda: is_unlocked(lock))
        log = self.root / "daemon.log"
        text = log.read_text(errors="replace") if log.is_file() else ""
        assert not any(mark in text for mark in CRASH_MARKS), text
