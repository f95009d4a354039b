"""Child processes, and what Linux tells about processes, files and devices."""

import fcntl
import mmap
import os
import shutil
import signal
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

FS_IOC_FIEMAP = 0xC020660B


class BenchError(Exception):
    """The run itself broke."""


class UnavailableError(Exception):
    """This host cannot measure something. The message says what it needs."""


@contextmanager
def deadline(seconds: int) -> Iterator[None]:
    """Turns a hang into an error, and again if the clean-up hangs too."""

    def give_up(*_: object) -> None:
        raise BenchError(f"no end after {seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds / 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    # No timeout: Python would poll for the exit, and add a millisecond to every timed call.
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, env=env
    )
    if done.returncode != 0:
        raise BenchError(f"{' '.join(map(str, command))}: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def need(program: str, package: str) -> Path:
    found = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if found is None:
        raise UnavailableError(f"needs {package}")
    return Path(found)


@contextmanager
def child(
    *command: str | Path, env: Mapping[str, str] | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """A process with pipes for input and output, which does not outlive the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=env
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                process.terminate()


def failure_of(process: "subprocess.Popen[str]") -> BenchError:
    complaint = process.stderr.read().strip() if process.stderr else ""
    return BenchError(complaint or f"{process.args!r} ended with status {process.wait()}")


def await_ready(process: "subprocess.Popen[str]") -> None:
    if process.stdout is None or process.stdout.readline() != "ready\n":
        raise failure_of(process)


def milliseconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def on_schedule(action: Callable[[], object], period: float, count: int) -> None:
    """Acts at the start of each period, or as soon as the last action has returned."""
    start = time.monotonic()
    for number in range(1, count + 1):
        action()
        time.sleep(max(0, start + number * period - time.monotonic()))


def _proc_number(file: str, key: str) -> int:
    for line in Path("/proc", file).read_text().splitlines():
        name, _, value = line.partition(":")
        if name == key:
            return int(value.split()[0])
    raise UnavailableError(f"needs {key} in /proc/{file}")


def bytes_written_under(directory: Path) -> int:
    """By anyone, to the block device that holds the directory.

    A process's own write_bytes would not do: it counts a whole folio for each dirty block in it.
    """
    device = directory.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not counters.exists():
        raise UnavailableError("needs a block device's counters; put --scratch on ext4 or XFS")
    return int(counters.read_text().split()[6]) * 512


def bytes_fetched_by(pid: int) -> int:
    return _proc_number(f"{pid}/io", "read_bytes")


def private_bytes(pid: int) -> int:
    return 1024 * sum(_proc_number(f"{pid}/status", key) for key in ("RssAnon", "VmSwap", "VmPTE"))


def proportional_bytes(pid: int) -> int:
    """All that it has in memory, each shared page divided among its users, and its page tables."""
    return 1024 * (
        _proc_number(f"{pid}/smaps_rollup", "Pss") + _proc_number(f"{pid}/status", "VmPTE")
    )


def dirty_bytes() -> int:
    """Of the whole host."""
    return 1024 * _proc_number("meminfo", "Dirty")


def cpu_nanoseconds(pid: int) -> int:
    """Of all threads. The clock's number is what clock_getcpuclockid(3) would give."""
    return time.clock_gettime_ns(~pid << 3 | 2)


def files_under(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def allocated_bytes(directory: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in files_under(directory))


def cached_bytes(directory: Path) -> int:
    """How much of its files is in the page cache."""
    words = ("--bytes", "--noheadings", "--output", "RES", *map(str, files_under(directory)))
    return sum(map(int, run(need("fincore", "util-linux-extra"), *words).split()))


def count_extents(path: Path) -> int:
    # struct fiemap, for the whole file and with room for no extent.
    query = bytearray(struct.pack("QQ4I", 0, (1 << 64) - 1, 0, 0, 0, 0))
    with path.open("rb") as file:
        fcntl.ioctl(file, FS_IOC_FIEMAP, query)
    return int(struct.unpack("QQ4I", query)[3])


def evict_file(path: Path) -> None:
    """Drops it from the page cache, but for the pages that some process maps."""
    with path.open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def evict(directory: Path) -> None:
    for path in files_under(directory):
        evict_file(path)


def warm_free_memory(size: int) -> None:
    """A hypervisor takes back pages that have been free for seconds, and their next use is slow."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        with suppress(OSError):  # Then in small pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)


def write_noise(path: Path, size: int) -> None:
    piece = os.urandom(1 << 20)
    with path.open("wb") as file:
        for _ in range(size // len(piece)):
            file.write(piece)
