"""The published snapshot experiments: the same change, onto a small state and a large one."""

from contextlib import ExitStack
from functools import partial

from ..load import Load
from ..results import Bound
from ..settings import GIB, MIB
from ..subjects.file_systems import make_ext4
from ..subjects.guest import scale_down
from ..subjects.guest_disks import (
    LAMELLA,
    QCOW2,
    RAW,
    Machine,
    do_on_all,
    guest_disks,
    machines,
)
from ..system import milliseconds_of
from ..workspace import Workspace, once
from .row import Measured, in_guests, interleave_several

FULL_CHANGE = 100 * MIB
# In multiples of the change: about 500 MB and 4 GB.
STATES = {"small state": 5, "8 times the state": 40}
SMALL, LARGE = STATES
TIME, BYTES = "time", "bytes"


def _write(name: str) -> str:
    """Past the guest's cache and with no flush, so the snapshot has to make it durable."""
    return f"dd if=/tmp/noise of=/disk/{name} bs=1M oflag=direct conv=notrunc 2>&1"


def _sample(machine: Machine) -> dict[str, float]:
    machine.guest.do(_write("change"))
    kept: list[int] = []
    taken = milliseconds_of(lambda: kept.append(machine.disk.snapshot(machine.guest)))
    return {TIME: taken, BYTES: kept[0] / MIB}


@once
def _snapshots(space: Workspace) -> dict[str, Measured]:
    mebibytes = FULL_CHANGE // scale_down(space) // MIB
    subjects: dict[str, Machine] = {}
    with ExitStack() as stack:
        image = make_ext4(stack.enter_context(space.directory()) / "image", 8 * GIB)
        for state, pieces in STATES.items():
            disks = stack.enter_context(guest_disks(space, image, Load("mixed", depth=64)))
            booted = stack.enter_context(machines(space, disks, GIB // 2))
            do_on_all(
                [machine.guest for machine in booted.values()],
                f"dd if=/dev/urandom of=/tmp/noise bs=1M count={mebibytes} iflag=fullblock; "
                f"for piece in change $(seq {pieces - 1}); do {_write('$piece')}; done; sync",
            )
            for name, machine in booted.items():
                machine.disk.snapshot(machine.guest)
                subjects[f"{name}, {state}"] = machine
        probes = {name: partial(_sample, machine) for name, machine in subjects.items()}
        measured = interleave_several(space, {TIME: "ms", BYTES: "MiB"}, probes)
    for state, pieces in STATES.items():
        note = f"{mebibytes:,} MiB onto {mebibytes * pieces:,} MiB"
        measured[TIME][f"{LAMELLA}, {state}"].note = note
    return measured


def _growth(space: Workspace) -> Measured:
    return _snapshots(space)[TIME]


def _onto_large(space: Workspace) -> Measured:
    return {
        f"{name}, {figure}": _snapshots(space)[figure][f"{name}, {LARGE}"]
        for figure in (TIME, BYTES)
        for name in (LAMELLA, RAW, QCOW2)
    }


ROWS = (
    in_guests(
        "state-growth",
        "Snapshot time as the state grows 8 times",
        _growth,
        Bound(f"{LAMELLA}, {LARGE}", "within", 1.5, f"{LAMELLA}, {SMALL}"),
    ),
    in_guests("change-onto-state", "A snapshot of 100 MB written onto 4 GB", _onto_large),
)
