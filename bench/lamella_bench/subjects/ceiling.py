"""Lamella's vhost-user server over one mapped file, with no engine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..system import await_ready, child
from ..workspace import Workspace
from .disk import Disk


class CeilingDisk(Disk):
    def __init__(self, space: Workspace, directory: Path) -> None:
        super().__init__(space, directory)
        self._file = directory / "disk.raw"
        self._running = ExitStack()
        self._pid = 0
        with self._file.open("wb") as file:
            file.truncate(space.settings.span)

    @property
    def pid(self) -> int:
        return self._pid

    def start(self) -> None:
        program = self.space.build / "lamella-ceiling"
        process = self._running.enter_context(child(program, self.socket, self._file))
        self._pid = process.pid
        await_ready(process)

    def stop(self) -> None:
        self._running.close()


@contextmanager
def ceiling_disk(space: Workspace) -> Iterator[CeilingDisk]:
    with space.directory() as directory:
        disk = CeilingDisk(space, directory)
        try:
            disk.start()
            yield disk
        finally:
            disk.stop()
