"""A file system of its own for each subject, on a loop device over a file that we made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import disk_usage

from ..settings import GIB
from ..system import BenchError, UnavailableError, need, run
from ..workspace import Workspace
from .file_systems import make_btrfs, make_ext4, mounted, need_root

# Or a kernel thread would write ext4's inode tables during the samples.
OPTIONS = {"ext4": "noinit_itable", "btrfs": "defaults"}


def sync_file_system(path: Path) -> None:
    run("sync", "--file-system", path)


@contextmanager
def _loop_device(image: Path) -> Iterator[Path]:
    """With direct I/O, so that no second page cache lies under the file system."""
    losetup = need("losetup", "losetup")
    try:
        device = Path(run(losetup, "--find", "--show", "--direct-io=on", image).strip())
    except BenchError as error:
        raise UnavailableError("needs loop devices with direct I/O") from error
    try:
        yield device
    finally:
        run(losetup, "--detach", device)


@dataclass(frozen=True)
class Volume:
    kind: str
    image: Path
    device: Path
    top: Path

    def used_bytes(self) -> int:
        sync_file_system(self.top)
        return disk_usage(self.top).used

    def copy_as_after_power_cut(self, copy: Path) -> None:
        """The image holds what has reached the device, and nothing that is only in a cache."""
        for _ in range(10):
            before = self._writes()
            run("cp", "--sparse=always", self.image, copy)
            if self._writes() == before:
                return
        raise BenchError("the volume was never still for long enough to copy it")

    def _writes(self) -> tuple[str, str]:
        """Those completed, and the requests in flight."""
        counters = Path("/sys/block", self.device.name, "stat").read_text().split()
        return counters[4], counters[8]


@contextmanager
def volume_on(kind: str, image: Path) -> Iterator[Volume]:
    with ExitStack() as stack:
        device = stack.enter_context(_loop_device(image))
        top = stack.enter_context(mounted(kind, OPTIONS[kind], device, image.with_suffix("")))
        yield Volume(kind, image, device, top)


@contextmanager
def new_volume(space: Workspace, kind: str, size: int) -> Iterator[Volume]:
    need_root()
    with space.directory() as directory:
        image = (make_btrfs if kind == "btrfs" else make_ext4)(directory / "volume.img", size)
        with volume_on(kind, image) as volume:
            yield volume


@contextmanager
def btrfs_subvolume(space: Workspace) -> Iterator[Path]:
    with new_volume(space, "btrfs", 16 * GIB) as volume:
        run("btrfs", "subvolume", "create", volume.top / "live")
        yield volume.top / "live"
