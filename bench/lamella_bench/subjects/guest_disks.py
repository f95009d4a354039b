"""The three disks that a guest is measured on, each of which starts as the same raw image."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..load import Load, fill
from ..settings import MIB
from ..system import run
from ..workspace import Workspace
from .guest import Guest, qemu_guest
from .lamella import LamellaDisk, lamella_root
from .qemu import SUBCLUSTERS, Config, blank_qemu_disk, qemu_disk

LAMELLA = "Lamella"
RAW = "a raw file"
QCOW2 = "qcow2"


class GuestDisk(ABC):
    """Served on `socket`. A snapshot is durable when it returns."""

    socket: Path
    note = ""

    @abstractmethod
    def snapshot(self, guest: Guest) -> int:
        """Returns the bytes that it holds of its own."""

    @abstractmethod
    def restored(self) -> AbstractContextManager[Path]:
        """The socket of a new disk that starts as the last snapshot."""


class _Lamella(GuestDisk):
    def __init__(self, space: Workspace, stack: ExitStack, image: Path) -> None:
        self._disk = LamellaDisk(space, stack.enter_context(lamella_root(space)))
        self._disk.root.do("import", image, "image", "--format", "raw")
        self._disk.root.do("create", LamellaDisk.NAME, "--from", "image")
        self._disk.start()
        self._last = ""
        self.socket = self._disk.socket

    def snapshot(self, guest: Guest) -> int:
        taken = self._disk.snapshot()
        self._last = taken.name
        return taken.changed_bytes

    @contextmanager
    def restored(self) -> Iterator[Path]:
        socket = self._disk.space.new_socket()
        self._disk.root.do("fork", self._last, socket.stem)
        self._disk.root.do("attach", socket.stem, "--vhost-user", socket)
        yield socket
        self._disk.root.do("detach", socket.stem, "--force")


class _Qemu(GuestDisk):
    def __init__(self, space: Workspace, stack: ExitStack, image: Path, config: Config) -> None:
        self._disk = stack.enter_context(blank_qemu_disk(space, config))
        self._disk.create_as_copy(image)
        self._disk.start()
        self._size = image.stat().st_size
        self._last = self._disk.directory / "copy"
        self.socket = self._disk.socket
        self.note = str(config).partition(", ")[2]


class _Raw(_Qemu):
    def snapshot(self, guest: Guest) -> int:
        self._last = self._disk.directory / f"copy{len(list(self._disk.directory.iterdir()))}"
        with guest.paused():
            run("cp", "--reflink=never", self._disk.top_file, self._last)
        run("sync", self._last, self._last.parent)
        return self._last.stat().st_blocks * 512

    @contextmanager
    def restored(self) -> Iterator[Path]:
        with blank_qemu_disk(self._disk.space, self._disk.config) as disk:
            disk.create_as_copy(self._last)
            disk.start()
            yield disk.socket


class _Qcow2(_Qemu):
    def snapshot(self, guest: Guest) -> int:
        self._last = self._disk.switch_to_overlay(self._size)
        return self._last.stat().st_blocks * 512

    @contextmanager
    def restored(self) -> Iterator[Path]:
        with blank_qemu_disk(self._disk.space, self._disk.config) as disk:
            disk.create_from(self._last)
            disk.start()
            yield disk.socket


@functools.cache
def _best_aio(space: Workspace, config: Config, load: Load) -> Config:
    """The pre-round uses the native client, since a guest's CPU would hide the difference."""

    def rate(config: Config) -> float:
        with qemu_disk(space, config) as disk:
            disk.run(fill(32 * MIB, flush=True))
            return disk.run(replace(load, span=32 * MIB, seconds=space.settings.seconds / 2)).rate

    return max((replace(config, aio=aio) for aio in ("threads", "io_uring")), key=rate)


@contextmanager
def guest_disks(space: Workspace, image: Path, like: Load) -> Iterator[dict[str, GuestDisk]]:
    """QEMU's are set up for a load like the one given."""
    raw = _best_aio(space, Config("raw", ""), like)
    qcow2 = _best_aio(space, Config("qcow2", "", SUBCLUSTERS), like)
    with ExitStack() as stack:
        yield {
            LAMELLA: _Lamella(space, stack, image),
            RAW: _Raw(space, stack, image, raw),
            QCOW2: _Qcow2(space, stack, image, qcow2),
        }


@dataclass(frozen=True)
class Machine:
    disk: GuestDisk
    guest: Guest


@contextmanager
def machines(
    space: Workspace, disks: dict[str, GuestDisk], memory: int
) -> Iterator[dict[str, Machine]]:
    """A guest on each disk. All stay up, so that they can take turns without booting again."""
    with ExitStack() as stack:
        yield {
            name: Machine(disk, stack.enter_context(qemu_guest(space, disk.socket, memory)))
            for name, disk in disks.items()
        }


def do_on_all(guests: list[Guest], script: str) -> None:
    """At once, for what is not timed."""
    for guest in guests:
        guest.begin(script)
    for guest in guests:
        guest.finish()
