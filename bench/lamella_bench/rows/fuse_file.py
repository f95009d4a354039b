"""One request at a time through a FUSE file, which is how Firecracker uses a file drive."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..results import Bound
from ..subjects.lamella import lamella_root
from ..subjects.qemu import Config, QemuDisk
from ..system import UnavailableError, need, run, write_noise
from ..workspace import Workspace
from .row import LAMELLA, QEMU, REQUEST_PATH, Measured, Row, interleave

RAW_FILE = "a raw file"
QEMU_CONFIG = Config("raw", "io_uring")


class _QemuFile(QemuDisk):
    @property
    def path(self) -> Path:
        return self.directory / "exported"

    def _arguments(self) -> Iterator[str]:
        yield from super()._arguments()
        export = {
            "type": "fuse",
            "id": "file",
            "node-name": self._top,
            "writable": True,
            "mountpoint": str(self.path),
        }
        yield from ("--export", json.dumps(export))


@contextmanager
def _qemu_file(space: Workspace) -> Iterator[Path]:
    with space.directory() as directory:
        disk = _QemuFile(space, directory, QEMU_CONFIG)
        disk.path.touch()
        disk.create(space.settings.disk)
        try:
            disk.start()
            yield disk.path
        finally:
            disk.stop()


def _fio(space: Workspace, path: Path, *job: str) -> float:
    size = f"--size={space.settings.span}"
    words = ("--name=job", "--output-format=json", "--invalidate=0", f"--filename={path}", size)
    result = json.loads(run(need("fio", "fio"), *words, "--ioengine=psync", *job))["jobs"][0]
    return float(result["read"]["iops"] + result["write"]["iops"]) / 1000


def _warm_rate(space: Workspace, path: Path, job: list[str], *flags: str) -> float:
    # A host may drop idle pages from its cache while the other subjects have their turns.
    _fio(space, path, "--rw=read", "--bs=1m", *flags)
    return _fio(space, path, *job, *flags)


def _measure(work: str, space: Workspace) -> Measured:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise UnavailableError("needs /dev/fuse")
    settings = space.settings
    job = [f"--rw={work}", "--bs=4k", "--time_based", f"--runtime={settings.seconds * 1000:.0f}ms"]
    job.append(f"--ramp_time={settings.warm_up * 1000:.0f}ms")
    with lamella_root(space) as root, _qemu_file(space) as exported:
        served, raw = root.path.with_name("served"), root.path.with_name("raw")
        root.do("create", "disk", "--size", str(settings.disk))
        root.do("attach", "disk", "--file", served)
        write_noise(raw, settings.span)
        for path in (served, exported):
            _fio(space, path, "--rw=write", "--bs=1m", "--direct=1", "--end_fsync=1")
        # Without O_DIRECT, the kernel's cache would answer in QEMU's place.
        probes = {
            LAMELLA: partial(_warm_rate, space, served, job, "--direct=1"),
            QEMU: partial(_warm_rate, space, exported, job, "--direct=1"),
            RAW_FILE: partial(_warm_rate, space, raw, job),
        }
        measured = interleave(space, "k/s", probes)
    measured[QEMU].note = str(QEMU_CONFIG)
    return measured


ROWS = tuple(
    Row(
        f"file-{work}",
        REQUEST_PATH,
        f"4 KiB random {work} through the FUSE file, depth 1",
        partial(_measure, f"rand{work}"),
        (Bound(LAMELLA, "at least", 1.5, QEMU), Bound(LAMELLA, "at least", 5, QEMU, "aim")),
    )
    for work in ("read", "write")
)
