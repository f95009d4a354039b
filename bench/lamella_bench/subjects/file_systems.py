"""The peers that are file systems. Mounting them needs root."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..system import BenchError, UnavailableError, allocated_bytes, need, run
from ..workspace import Workspace


def need_root() -> None:
    if os.geteuid() != 0:
        raise UnavailableError("needs root")


def make_ext4(image: Path, size: int, tree: Path | None = None) -> Path:
    with image.open("wb") as file:
        file.truncate(size)
    # A new file reads as zeros already.
    options = ("-q", "-b", "4096", "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard")
    run(need("mkfs.ext4", "e2fsprogs"), *options, *(("-d", str(tree)) if tree else ()), image)
    return image


def make_btrfs(image: Path, size: int) -> Path:
    mkfs = need("mkfs.btrfs", "btrfs-progs")
    with image.open("wb") as file:
        file.truncate(size)
    run(mkfs, image)
    return image


@contextmanager
def mounted(kind: str, options: str, source: str | Path, point: Path) -> Iterator[Path]:
    point.mkdir()
    try:
        run("mount", "-t", kind, "-o", options, source, point)
    except BenchError as error:
        raise UnavailableError(f"needs a kernel that mounts {kind} here") from error
    try:
        yield point
    finally:
        run("umount", point)


@contextmanager
def mounted_ext4(image: Path) -> Iterator[Path]:
    """Read-only, beside the image."""
    need_root()
    with mounted("ext4", "loop,ro", image, image.with_suffix(".mount")) as top:
        yield top


def snapshot_subvolume(subvolume: Path) -> None:
    name = f"snapshot{len(list(subvolume.parent.iterdir()))}"
    run("btrfs", "subvolume", "snapshot", "-r", subvolume, subvolume.with_name(name))


def overlay_cost_of_one_byte(space: Workspace, file: Path) -> int:
    """The bytes that OverlayFS keeps once one byte of a lower file has changed."""
    need_root()
    with space.directory() as directory:
        upper, work = directory / "upper", directory / "work"
        upper.mkdir()
        work.mkdir()
        options = f"lowerdir={file.parent},upperdir={upper},workdir={work}"
        with (
            mounted("overlay", options, "overlay", directory / "mount") as merged,
            (merged / file.name).open("r+b") as changed,
        ):
            changed.write(b"x")
        return allocated_bytes(upper)
