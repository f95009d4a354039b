"""The time and space that snapshots and new disks take."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..load import Load, fill
from ..results import Bound, Series
from ..settings import BLOCK, GIB, MIB, TIB
from ..subjects.containers import static_busybox
from ..subjects.file_systems import overlay_cost_of_one_byte, snapshot_subvolume
from ..subjects.lamella import LamellaDisk, Root, lamella_disk, lamella_root
from ..subjects.qemu import QCOW2, blank_qemu_disk
from ..subjects.volumes import btrfs_subvolume
from ..system import UnavailableError, allocated_bytes, milliseconds_of, need, run, write_noise
from ..workspace import Workspace
from .row import LAMELLA, QEMU, SNAPSHOTS, Measured, Row, interleave

BTRFS = "Btrfs"
OVERLAY = "OverlayFS"
CHANGED = "the change"
SMALL = "1 GiB disk"
HUGE = "8 TiB disk"
FEW = "ten snapshots"
MANY = "many snapshots"
SIZES = {SMALL: GIB, HUGE: 8 * TIB}


def _lamella_call(disk: LamellaDisk, written: int, flush: bool) -> float:
    os.sync()
    disk.run(fill(written, flush=flush))
    return milliseconds_of(disk.snapshot)


def _btrfs_call(subvolume: Path, written: int, flush: bool) -> float:
    os.sync()
    write_noise(subvolume / str(time.monotonic_ns()), written)
    if flush:
        os.sync()
    return milliseconds_of(lambda: snapshot_subvolume(subvolume))


def _snapshot_calls(space: Workspace, sizes: dict[str, int], written: int, flush: bool) -> Measured:
    probes: dict[str, Callable[[], float]] = {}
    skipped: Measured = {}
    with ExitStack() as stack:
        for name, size in sizes.items():
            disk = stack.enter_context(lamella_disk(space, size))
            probes[name] = partial(_lamella_call, disk, written, flush)
        try:
            subvolume = stack.enter_context(btrfs_subvolume(space))
            probes[BTRFS] = partial(_btrfs_call, subvolume, written, flush)
        except UnavailableError as reason:
            skipped[BTRFS] = Series("ms", note=str(reason))
        return interleave(space, "ms", probes) | skipped


def _dirty_call(space: Workspace) -> Measured:
    return _snapshot_calls(space, {LAMELLA: space.settings.disk}, space.settings.change, False)


def _clean_call(space: Workspace) -> Measured:
    return _snapshot_calls(space, SIZES, MIB, True)


def _create_and_attach(space: Workspace) -> Measured:
    def lamella(root: Root, base: str) -> float:
        name = f"fork{time.monotonic_ns()}"

        def create_and_attach() -> None:
            root.do("create", name, "--from", base)
            root.do("attach", name, "--vhost-user", space.new_socket())

        return milliseconds_of(create_and_attach)

    def qemu(base: Path) -> float:
        with blank_qemu_disk(space, QCOW2[0]) as disk:
            return milliseconds_of(lambda: disk.create_from(base)) + milliseconds_of(disk.start)

    probes: dict[str, Callable[[], float]] = {}
    with ExitStack() as stack:
        for name, size in SIZES.items():
            disk = stack.enter_context(lamella_disk(space, size))
            disk.run(fill(space.settings.change, flush=True))
            probes[name] = partial(lamella, disk.root, disk.snapshot().name)
        base = stack.enter_context(space.directory()) / "base.qcow2"
        run("qemu-img", "create", "-f", "qcow2", base, str(SIZES[SMALL]))
        probes[QEMU] = partial(qemu, base)
        return interleave(space, "ms", probes)


def _history(space: Workspace) -> Measured:
    span = space.settings.change

    def change(disk: LamellaDisk, seed: int) -> None:
        disk.run(Load("write", span=span, requests=4, seed=seed + 2))
        disk.snapshot()

    def visit(disk: LamellaDisk) -> None:
        disk.start()
        disk.run(Load("read", "shuffled", depth=64, span=span, requests=span // BLOCK))
        change(disk, 0)
        disk.stop()

    probes: dict[str, Callable[[], float]] = {}
    with ExitStack() as stack:
        for name, count in {MANY: space.settings.history, FEW: 10}.items():
            disk = stack.enter_context(lamella_disk(space))
            disk.run(fill(span, flush=True))
            for seed in range(count):
                change(disk, seed)
            disk.stop()
            probes[name] = partial(milliseconds_of, partial(visit, disk))
        for warm_up in probes.values():
            warm_up()
        measured = interleave(space, "ms", probes)
    measured[MANY].note = f"{space.settings.history:,}"
    return measured


def _guest_cost_of_one_byte(root: Root) -> float:
    name = f"fork{time.monotonic_ns()}"
    root.do("create", name, "--from", "base")
    change = ("dd", "if=/busybox", "of=/large", "bs=1", "count=1", "seek=12345", "conv=notrunc")
    root.do("run", name, "--net", "none", "--", "/busybox", *change)
    return root.snapshot(name).changed_bytes / MIB


def _one_byte(space: Workspace) -> Measured:
    need("qemu-system-x86_64", "qemu-system-x86")
    with space.directory() as tree, lamella_root(space) as root:
        shutil.copy(static_busybox(), tree)
        write_noise(tree / "large", space.settings.backlog)
        root.do("import", tree, "base")
        measured = interleave(space, "MiB", {LAMELLA: lambda: _guest_cost_of_one_byte(root)})
        try:
            # Once is enough: it copies the whole file every time.
            cost = overlay_cost_of_one_byte(space, tree / "large")
            measured[OVERLAY] = Series("MiB", [cost / MIB])
        except UnavailableError as reason:
            measured[OVERLAY] = Series("MiB", note=str(reason))
    return measured


def _bytes_kept(space: Workspace) -> Measured:
    change = space.settings.change

    def probe(disk: LamellaDisk) -> float:
        before = allocated_bytes(disk.directory)
        disk.run(fill(change, flush=False))
        disk.snapshot()
        return (allocated_bytes(disk.directory) - before) / MIB

    with lamella_disk(space) as disk:
        disk.run(fill(space.settings.span, flush=True))
        disk.snapshot()
        measured = interleave(space, "MiB", {LAMELLA: lambda: probe(disk)})
    return measured | {CHANGED: Series("MiB", [change / MIB])}


def _bytes_published(space: Workspace) -> Measured:
    change = space.settings.change

    def probe(root: Root, socket: Path, store: Path, noise: Path) -> float:
        # The client's pattern would be stored once, and compressed.
        noise.write_bytes(os.urandom(change))
        before = allocated_bytes(store)
        uri = f"nbd+unix:///?socket={socket}"
        run("qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", noise, uri)
        root.do("push", root.snapshot("disk").name)
        return (allocated_bytes(store) - before) / MIB

    with space.directory() as directory, lamella_root(space) as root:
        socket, store = space.new_socket(), directory / "store"
        root.do("store", "set", store)
        root.do("create", "disk", "--size", str(space.settings.disk))
        root.do("attach", "disk", "--nbd", socket)
        probes = {LAMELLA: partial(probe, root, socket, store, directory / "noise")}
        return interleave(space, "MiB", probes) | {CHANGED: Series("MiB", [change / MIB])}


ROWS = (
    Row(
        "snapshot-dirty",
        SNAPSHOTS,
        "Snapshot call, the change unflushed",
        _dirty_call,
        (Bound(LAMELLA, "at most", 1, BTRFS),),
    ),
    Row(
        "snapshot-clean",
        SNAPSHOTS,
        "Snapshot call, nothing unflushed",
        _clean_call,
        (Bound(HUGE, "within", 1.5, SMALL),),
    ),
    Row(
        "create",
        SNAPSHOTS,
        "Create and attach",
        _create_and_attach,
        (Bound(SMALL, "under", 1, QEMU), Bound(HUGE, "within", 1.5, SMALL)),
    ),
    Row(
        "history",
        SNAPSHOTS,
        "Attach, read, snapshot and detach after a long history",
        _history,
        (Bound(MANY, "at most", 1.5, FEW),),
    ),
    Row(
        "one-byte",
        SNAPSHOTS,
        "Bytes kept for one byte written into a base file",
        _one_byte,
        (Bound(LAMELLA, "under", 1),),
        boots_guests=True,
    ),
    Row(
        "bytes-kept",
        SNAPSHOTS,
        "Bytes kept for the change",
        _bytes_kept,
        (Bound(LAMELLA, "at most", 1.02, CHANGED),),
    ),
    Row(
        "bytes-published",
        SNAPSHOTS,
        "Bytes published for the change",
        _bytes_published,
        (Bound(LAMELLA, "at most", 1.02, CHANGED),),
    ),
)
