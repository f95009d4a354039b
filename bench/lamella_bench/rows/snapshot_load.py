"""What snapshots cost a disk that is busy: its rate of writes, and its stall by backlog."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..load import Load, backlog, fill
from ..results import Bound, Series
from ..settings import MIB
from ..subjects.disk import Disk
from ..subjects.file_systems import snapshot_subvolume
from ..subjects.lamella import lamella_disk
from ..subjects.qemu import QCOW2, SMALL_CLUSTERS, SUBCLUSTERS, Config, QemuDisk, qemu_disk
from ..subjects.volumes import btrfs_subvolume
from ..system import UnavailableError, dirty_bytes, on_schedule, run
from ..workspace import Workspace
from .row import LAMELLA, SNAPSHOTS, Measured, Row, interleave, interleave_several

QCOW2_NAME = "qcow2"
TUNED_QCOW2 = "qcow2, tuned"
BTRFS = "Btrfs"
STALL, WRITING, DIRTY = "stall", "writing them", "host's dirty cache at the call"
PERIODS = 3
# The load goes on this long after the call, to catch what a back end puts off.
AFTERMATH = 0.1

# A new disk, and the call that takes a snapshot of it.
Subject = AbstractContextManager[tuple[Disk, Callable[[], object]]]


@dataclass(frozen=True)
class Way:
    """How qcow2 is set up, and how its snapshots are taken."""

    config: Config
    external: bool

    def __str__(self) -> str:
        settings = str(self.config).removeprefix("qcow2, ")
        return f"{'external' if self.external else 'internal'} snapshots, {settings}"


WAYS = tuple(
    Way(replace(QCOW2[0], options=options), external)
    for external, options in (
        (False, ""),
        (False, SUBCLUSTERS),
        (True, SUBCLUSTERS),
        (True, SMALL_CLUSTERS),
    )
)


def _best_way(cost: Callable[[Way], float]) -> Way:
    """The pre-round. Only the winner is tried with the other `aio`."""
    costs = {way: cost(way) for way in WAYS}
    best = min(costs, key=costs.__getitem__)
    other = replace(best, config=replace(best.config, aio=QCOW2[1].aio))
    return other if cost(other) < costs[best] else best


@contextmanager
def _lamella(space: Workspace) -> Iterator[tuple[Disk, Callable[[], object]]]:
    with lamella_disk(space) as disk:
        yield disk, disk.snapshot


@contextmanager
def _qcow2(space: Workspace, way: Way) -> Iterator[tuple[Disk, Callable[[], object]]]:
    with qemu_disk(space, way.config) as disk:
        external = partial(disk.switch_to_overlay, space.settings.disk)
        yield disk, external if way.external else disk.snapshot


@contextmanager
def _raw_on_btrfs(space: Workspace, subvolume: Path) -> Iterator[tuple[Disk, Callable[[], object]]]:
    disk = QemuDisk(space, subvolume, Config("raw", "threads"))
    disk.create(space.settings.disk)
    try:
        disk.start()
        yield disk, partial(snapshot_subvolume, subvolume)
    finally:
        disk.stop()
        disk.top_file.unlink()
        for snapshot in subvolume.parent.glob("snapshot*"):
            run("btrfs", "subvolume", "delete", snapshot)
        run("btrfs", "filesystem", "sync", subvolume)


def _rate_under_snapshots(subject: Subject, periods: int = PERIODS) -> float:
    with subject as (disk, snapshot):
        settings = disk.space.settings
        disk.run(fill(settings.span, flush=True))
        snapshot()
        # The warm-up leaves the first snapshot a period's writes, as every later one has.
        load = Load("write", depth=64, span=settings.span, warm_up=settings.period)
        schedule = partial(on_schedule, snapshot, settings.period, periods)
        return disk.run_during(load, schedule).rate / 1000


def _scheduled(space: Workspace) -> Measured:
    way = _best_way(lambda way: -_rate_under_snapshots(_qcow2(space, way), periods=1))
    probes = {
        LAMELLA: lambda: _rate_under_snapshots(_lamella(space)),
        QCOW2_NAME: lambda: _rate_under_snapshots(_qcow2(space, way)),
    }
    measured = interleave(space, "k/s", probes)
    measured[QCOW2_NAME].note = str(way)
    return measured


def _backlogs(space: Workspace) -> list[int]:
    return [space.settings.backlog // share for share in (64, 16, 4, 1)]


def _stall(subject: Callable[[], Subject], size: int) -> dict[str, float]:
    """A subject can avoid the stall by flushing unasked, which the other two figures show."""
    with subject() as (disk, snapshot):
        figures = {WRITING: disk.run(backlog(size)).seconds}

        def snapshot_and_linger() -> None:
            figures[DIRTY] = dirty_bytes() / MIB
            snapshot()
            time.sleep(AFTERMATH)

        # It stays within the smallest backlog, and so adds to none.
        load = Load("mixed", span=_backlogs(disk.space)[0], warm_up=disk.space.settings.warm_up / 4)
        figures[STALL] = disk.run_during(load, snapshot_and_linger).longest_gap * 1000
        return figures


def _stall_curve(space: Workspace) -> Measured:
    way = _best_way(lambda way: _stall(partial(_qcow2, space, way), _backlogs(space)[-2])[STALL])
    subjects: dict[str, Callable[[], Subject]] = {
        LAMELLA: partial(_lamella, space),
        QCOW2_NAME: partial(_qcow2, space, WAYS[0]),
        TUNED_QCOW2: partial(_qcow2, space, way),
    }
    skipped: Measured = {}
    with ExitStack() as stack:
        try:
            subjects[BTRFS] = partial(
                _raw_on_btrfs, space, stack.enter_context(btrfs_subvolume(space))
            )
        except UnavailableError as reason:
            skipped[BTRFS] = Series("ms", note=str(reason))
        points = {
            f"{name}, {size // MIB:,} MiB": (name, size)
            for name in subjects
            for size in _backlogs(space)
        }
        probes = {
            label: partial(_stall, subjects[name], size) for label, (name, size) in points.items()
        }
        figures = interleave_several(space, {STALL: "ms", WRITING: "s", DIRTY: "MiB"}, probes)
    measured = figures.pop(STALL)
    for label, (name, size) in points.items():
        measured[label].curve, measured[label].x = name, size // MIB
        if size == _backlogs(space)[-1]:
            measured |= {f"{label}: {figure}": series[label] for figure, series in figures.items()}
    for curve, used in {QCOW2_NAME: WAYS[0], TUNED_QCOW2: way}.items():
        next(series for series in measured.values() if series.curve == curve).note = str(used)
    return measured | skipped


ROWS = (
    Row(
        "stall-curve",
        SNAPSHOTS,
        "I/O stall at a snapshot",
        _stall_curve,
        (),
        plot="curves",
    ),
    Row(
        "snapshot-writes",
        SNAPSHOTS,
        "4 KiB random write, depth 64, with a snapshot every second",
        _scheduled,
        (Bound(LAMELLA, "at least", 2, QCOW2_NAME),),
    ),
)
