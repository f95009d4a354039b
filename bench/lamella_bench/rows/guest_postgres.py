"""The published experiments with PostgreSQL."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ..load import Load
from ..results import Bound, Series
from ..subjects.guest import Guest, qemu_guest, scale_down
from ..subjects.guest_disks import (
    LAMELLA,
    RAW,
    GuestDisk,
    Machine,
    do_on_all,
    guest_disks,
    machines,
)
from ..subjects.postgres import MOUNT, START, database_image, guest_memory, inside, pgbench, query
from ..system import BenchError, on_schedule
from ..workspace import Workspace, once
from .row import Measured, in_guests, interleave_several

# Seconds, at the full size.
SAMPLE = 30
TIMELINE = 300
PERIOD = 30
# pgbench's time includes connecting, and its log's first and last seconds are only parts of one.
MARGIN = 6
WORKLOADS = {"TPC-B": "tpcb-like", "select-only": "select-only"}
RESTORE, BOOT, RECOVERY = "restore", "boot", "recovery"
COUNT_COMMITS = query("SELECT count(*) FROM pgbench_history")


def _seconds(space: Workspace, full: int) -> int:
    return max(full // scale_down(space), 1)


@contextmanager
def _disks(space: Workspace) -> Iterator[dict[str, GuestDisk]]:
    with guest_disks(space, database_image(space), Load("write", flush_every=1)) as disks:
        yield disks


@contextmanager
def _warm_servers(space: Workspace, disks: dict[str, GuestDisk]) -> Iterator[dict[str, Machine]]:
    with machines(space, disks, guest_memory(space)) as booted:
        guests = [machine.guest for machine in booted.values()]
        # Never scaled down: an emulated guest's rate takes as long as this to settle.
        do_on_all(guests, f"{MOUNT}; {START}; {pgbench(SAMPLE)}")
        yield booted


def _rate(guest: Guest, seconds: int, workload: str) -> float:
    output = guest.do(pgbench(seconds, "-b", workload))
    found = re.search(r"^tps = ([\d.]+)", output, re.MULTILINE)
    if not found:
        raise BenchError(f"pgbench printed {output}")
    return float(found[1])


@once
def _rates(space: Workspace) -> dict[str, Measured]:
    def sample(guest: Guest) -> dict[str, float]:
        return {name: _rate(guest, _seconds(space, SAMPLE), one) for name, one in WORKLOADS.items()}

    with _disks(space) as disks, _warm_servers(space, disks) as servers:
        probes = {name: partial(sample, machine.guest) for name, machine in servers.items()}
        measured = interleave_several(space, dict.fromkeys(WORKLOADS, "tps"), probes)
    for subjects in measured.values():
        for name, disk in disks.items():
            subjects[name].note = disk.note
    return measured


def _timeline(space: Workspace, machine: Machine, *, snapshots: bool) -> Series:
    seconds, period = _seconds(space, TIMELINE), _seconds(space, PERIOD)
    guest, marks = machine.guest, []
    guest_clock = float(guest.do(inside("date +%s.%N"))) - time.monotonic()

    def snapshot() -> None:
        marks.append(guest_clock + time.monotonic())
        machine.disk.snapshot(guest)

    log = "--log --log-prefix=/tmp/second --aggregate-interval=1"
    guest.begin(pgbench(seconds + MARGIN, log))
    if snapshots:
        time.sleep(2 + period / 2)
        on_schedule(snapshot, period, seconds // period)
    guest.finish()
    lines = guest.do("cut -d ' ' -f 1,2 /disk/tmp/second.*").splitlines()
    commits = {int(second): int(count) for second, count in map(str.split, lines)}
    first = min(commits) + 1
    # A second that the log skips had no commit. Those after its end were not measured.
    end = min(first + seconds, max(commits))
    samples = [float(commits.get(second, 0)) for second in range(first, end)]
    return Series("tps", samples, marks=[mark - first for mark in marks])


def _timelines(space: Workspace) -> Measured:
    measured: Measured = {}
    with _disks(space) as disks, _warm_servers(space, disks) as servers:
        for name, machine in servers.items():
            line = _timeline(space, machine, snapshots=name != RAW)
            line.note = f"{len(line.marks) or 'no'} snapshots"
            line.curve = f"{name}, {line.note}"
            measured[name] = line
            measured[f"{name}, seconds without commits"] = Series("s", [line.samples.count(0)])
    return measured


def _snapshot_under_load(space: Workspace, machine: Machine) -> int:
    """Returns the number of commits that it must hold."""
    machine.guest.do(f"{pgbench(TIMELINE)} >/dev/null &")
    time.sleep(_seconds(space, SAMPLE))
    committed = int(machine.guest.do(COUNT_COMMITS))
    machine.disk.snapshot(machine.guest)
    machine.guest.do("killall pgbench")
    return committed


def _restore(space: Workspace, disk: GuestDisk, committed: int) -> dict[str, float]:
    start = time.perf_counter()
    with disk.restored() as socket:
        served = time.perf_counter()
        with qemu_guest(space, socket, guest_memory(space)) as guest:
            guest.await_boot()
            booted = time.perf_counter()
            guest.do(f"{MOUNT}; {START}")
            recovered = time.perf_counter()
            guest.do("grep 'automatic recovery in progress' /disk/tmp/log")
            if (found := int(guest.do(COUNT_COMMITS))) < committed:
                raise BenchError(f"a snapshot holds {found} of the {committed} commits before it")
    return {RESTORE: (served - start) * 1000, BOOT: booted - served, RECOVERY: recovered - booted}


def _restores(space: Workspace) -> Measured:
    with _disks(space) as disks:
        with _warm_servers(space, disks) as servers:
            commits = {name: _snapshot_under_load(space, one) for name, one in servers.items()}
        probes = {name: partial(_restore, space, disks[name], commits[name]) for name in disks}
        measured = interleave_several(space, {RESTORE: "ms", BOOT: "s", RECOVERY: "s"}, probes)
    for name, count in commits.items():
        measured[RECOVERY][name].note = f"{count:,} commits, all found"
    return {
        f"{name}, {step}": series
        for step, subjects in measured.items()
        for name, series in subjects.items()
    }


def _workload(name: str, space: Workspace) -> Measured:
    return _rates(space)[name]


LEVEL = Bound(LAMELLA, "level with", 1, RAW)

ROWS = (
    in_guests("pgbench", "pgbench, TPC-B", partial(_workload, "TPC-B"), LEVEL),
    in_guests("pgbench-select", "pgbench, select-only", partial(_workload, "select-only"), LEVEL),
    in_guests(
        "pgbench-timeline",
        "pgbench for 5 minutes with a snapshot every 30 s, second by second",
        _timelines,
        Bound(f"{LAMELLA}, seconds without commits", "at most", 0),
        plot="timeline",
    ),
    in_guests("recovery", "Restoring a snapshot taken under pgbench", _restores),
)
