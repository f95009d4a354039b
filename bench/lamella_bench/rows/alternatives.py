"""Lamella beside the file systems that people use instead."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from ..results import Bound, Series
from ..settings import BLOCK, GIB, MIB
from ..subjects.file_systems import need_root
from ..subjects.sandboxes import Btrfs, BtrfsInPlace, FullCopy, Lamella, Overlay, Sandbox
from ..subjects.volumes import Volume, new_volume, sync_file_system, volume_on
from ..system import BenchError, UnavailableError, milliseconds_of, write_noise
from ..workspace import Workspace, once
from .row import LAMELLA, Measured, Row, interleave_several

TABLE = "File systems"
KINDS: dict[str, type[Sandbox]] = {
    LAMELLA: Lamella,
    "a full copy on ext4": FullCopy,
    "Btrfs": Btrfs,
    "Btrfs, chattr +C": BtrfsInPlace,
    "OverlayFS": Overlay,
}
# The steps of one sandbox's life, each a row: its title and its unit.
STEPS = {
    "fs-create": ("Creating a sandbox from the base", "ms"),
    "fs-one-byte": ("One byte into the large file, with fsync", "ms"),
    "fs-one-byte-space": ("The space that this byte takes", "MiB"),
    "fs-snapshot": ("A snapshot, the change unflushed", "ms"),
    "fs-diff": ("Finding the one changed file", "ms"),
    "fs-overwrite": ("Random 4 KiB overwrites of the large file, with fsync", "ms"),
    "fs-read": ("A cold sequential read of it afterwards", "MiB/s"),
    "fs-rollback": ("Rolling back", "ms"),
}
TEN = "fs-ten-snapshots"
LARGE, EDITED = "large", "small/edited"
SMALL_FILES = 1000
CRASH_FILES = 100
SYNCED, IN_SNAPSHOT, UNSYNCED = "synced", "in the snapshot", "never synced"


@contextmanager
def _opened(space: Workspace, kind: type[Sandbox], tree: Path) -> Iterator[tuple[Volume, Sandbox]]:
    size = 12 * space.settings.backlog + 4 * GIB
    with new_volume(space, kind.VOLUME, size) as volume, closing(kind(space, volume.top)) as box:
        box.load(tree)
        sync_file_system(volume.top)
        yield volume, box


def _make_tree(tree: Path, large: int) -> None:
    (tree / "small").mkdir()
    for name in (EDITED, *(f"small/other{number}" for number in range(SMALL_FILES - 1))):
        (tree / name).write_text(f"{name:1000}")
    write_noise(tree / LARGE, large)


def _write_and_sync(path: Path, data: bytes, offsets: list[int]) -> None:
    with path.open("r+b", buffering=0) as file:
        for offset in offsets:
            os.pwrite(file.fileno(), data, offset)
        os.fsync(file)


def _read_through(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _find_the_edit(box: Sandbox) -> float:
    _write_and_sync(box.live / EDITED, b"!", [0])
    sync_file_system(box.live)
    answers: list[str] = []
    taken = milliseconds_of(lambda: answers.append(box.diff()))
    if EDITED not in answers[0] or "small/other" in answers[0] or f"/{LARGE}" in answers[0]:
        raise BenchError(f"{type(box).__name__}'s diff found {answers[0][:300]}")
    return taken


def _life(volume: Volume, box: Sandbox) -> dict[str, float]:
    settings, large = box.space.settings, box.live / LARGE
    took = {"fs-create": milliseconds_of(box.create)}
    sync_file_system(box.live)
    before = volume.used_bytes()
    took["fs-one-byte"] = milliseconds_of(lambda: _write_and_sync(large, b"x", [12345]))
    sync_file_system(box.live)
    took["fs-one-byte-space"] = (volume.used_bytes() - before) / MIB
    write_noise(box.live / "change", settings.change)
    took["fs-snapshot"] = milliseconds_of(box.snapshot)
    took["fs-diff"] = _find_the_edit(box)

    offsets = random.Random(1).sample(
        range(0, settings.backlog, BLOCK), 4 * settings.scattered_writes
    )
    took["fs-overwrite"] = milliseconds_of(lambda: _write_and_sync(large, b"x" * BLOCK, offsets))
    box.make_cold(LARGE)
    took["fs-read"] = settings.backlog / MIB * 1000 / milliseconds_of(lambda: _read_through(large))

    took["fs-rollback"] = milliseconds_of(box.roll_back)
    if (box.live / EDITED).read_text().strip() != EDITED or not (box.live / "change").exists():
        raise BenchError(f"{type(box).__name__} did not roll back to its snapshot")
    box.destroy()
    sync_file_system(volume.top)
    return took


def _ten_snapshots(volume: Volume, box: Sandbox) -> Series:
    """Once is enough for space."""
    box.create()
    sync_file_system(box.live)
    before = volume.used_bytes()
    for number in range(10):
        write_noise(box.live / f"change{number}", box.space.settings.change // 10)
        box.snapshot()
    return Series("MiB", [(volume.used_bytes() - before) / MIB])


def _for_each_kind(action: Callable[[str, type[Sandbox]], None]) -> Measured:
    """Returns those that this host lacks."""
    need_root()
    skipped: Measured = {}
    for name, kind in KINDS.items():
        try:
            action(name, kind)
        except UnavailableError as reason:
            if name == LAMELLA:
                raise
            skipped[name] = Series("", note=str(reason))
    return skipped


@once
def _all_steps(space: Workspace) -> dict[str, Measured]:
    opened: dict[str, tuple[Volume, Sandbox]] = {}
    with ExitStack() as stack:
        with space.directory() as tree:
            _make_tree(tree, space.settings.backlog)
            skipped = _for_each_kind(
                lambda name, kind: opened.update(
                    {name: stack.enter_context(_opened(space, kind, tree))}
                )
            )
        units = {name: unit for name, (_, unit) in STEPS.items()}
        probes = {name: partial(_life, *subject) for name, subject in opened.items()}
        measured = interleave_several(space, units, probes)
        measured[TEN] = {name: _ten_snapshots(*subject) for name, subject in opened.items()}
    return {step: subjects | skipped for step, subjects in measured.items()}


def _step(name: str, space: Workspace) -> Measured:
    return _all_steps(space)[name]


def _crash_files(top: Path, group: str) -> dict[Path, bytes]:
    names = (f"{group}{number}" for number in range(CRASH_FILES))
    return {top / name: random.Random(name).randbytes(3 * BLOCK) for name in names}


def _write_group(top: Path, group: str) -> None:
    for path, content in _crash_files(top, group).items():
        path.write_bytes(content)


def _count_whole(top: Path, group: str) -> int:
    files = _crash_files(top, group).items()
    return sum(path.is_file() and path.read_bytes() == content for path, content in files)


def _survivors(space: Workspace, kind: type[Sandbox], tree: Path) -> dict[str, int]:
    with space.directory() as directory:
        with _opened(space, kind, tree) as (volume, box):
            box.create()
            _write_group(box.live, IN_SNAPSHOT)
            box.snapshot()
            _write_group(box.live, SYNCED)
            for path in (*_crash_files(box.live, SYNCED), box.live):
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)
            _write_group(box.live, UNSYNCED)
            volume.copy_as_after_power_cut(directory / "cut.img")
        with (
            volume_on(kind.VOLUME, directory / "cut.img") as cut,
            closing(kind(space, cut.top)) as found,
        ):
            newest, frozen = found.salvage(box.snapshots)
            places = {SYNCED: newest, IN_SNAPSHOT: frozen, UNSYNCED: newest}
            return {group: _count_whole(top, group) for group, top in places.items()}


def _crash(space: Workspace) -> Measured:
    measured: Measured = {}

    def crash(name: str, kind: type[Sandbox]) -> None:
        for group, count in _survivors(space, kind, tree).items():
            measured[f"{name}: {group}"] = Series("files", [count])

    with space.directory() as tree:
        (tree / "file").write_text("base")
        skipped = _for_each_kind(crash)
    return measured | skipped


ROWS = (
    *(Row(name, TABLE, title, partial(_step, name), ()) for name, (title, _) in STEPS.items()),
    Row(TEN, TABLE, "The space of ten snapshots that share the change", partial(_step, TEN), ()),
    Row(
        "fs-crash",
        TABLE,
        f"Files that are whole after a power cut, of {CRASH_FILES} in each group",
        _crash,
        tuple(
            Bound(f"{LAMELLA}: {group}", "at least", CRASH_FILES) for group in (SYNCED, IN_SNAPSHOT)
        ),
    ),
)
