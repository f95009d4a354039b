"""One request at a time through a FUSE file, which is how Firecracker uses a file drive."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..results import Bound
from ..subjects.fio import fio_rate
from ..subjects.lamella import lamella_root
from ..subjects.qemu import EVERY_CONFIG, Config, QemuDisk
from ..system import UnavailableError, write_noise
from ..workspace import Workspace
from .row import LAMELLA, QEMU, REQUEST_PATH, Measured, Row, best_config, interleave

RAW_FILE = "a raw file"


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
def _qemu_file(space: Workspace, config: Config) -> Iterator[Path]:
    with space.directory() as directory:
        disk = _QemuFile(space, directory, config)
        disk.path.touch()
        disk.create(space.settings.disk)
        try:
            disk.start()
            _fill(space, disk.path)
            yield disk.path
        finally:
            disk.stop()


def _fio(space: Workspace, path: Path, *job: str) -> float:
    return fio_rate(path, space.settings.span, "--ioengine=psync", *job)


def _fill(space: Workspace, path: Path) -> None:
    _fio(space, path, "--rw=write", "--bs=1m", "--direct=1", "--end_fsync=1")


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

    def trial(config: Config) -> float:
        with _qemu_file(space, config) as path:
            return _warm_rate(space, path, job, "--direct=1")

    config = best_config(EVERY_CONFIG, trial)
    with lamella_root(space) as root, _qemu_file(space, config) as exported:
        served, raw = root.path.with_name("served"), root.path.with_name("raw")
        root.do("create", "disk", "--size", str(settings.disk))
        root.do("attach", "disk", "--file", served)
        write_noise(raw, settings.span)
        _fill(space, served)
        # Without O_DIRECT, the kernel's cache would answer in QEMU's place.
        probes = {
            LAMELLA: partial(_warm_rate, space, served, job, "--direct=1"),
            QEMU: partial(_warm_rate, space, exported, job, "--direct=1"),
            RAW_FILE: partial(_warm_rate, space, raw, job),
        }
        measured = interleave(space, "k/s", probes)
    measured[QEMU].note = str(config)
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
