"""What every row works with."""

import functools
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from .load import Generator
from .settings import BLOCK, GIB, Settings
from .system import count_extents, evict_file, files_under

MANY_EXTENTS = 200
# More than the file systems need, which come late in a run.
ROOM_TO_KEEP = 35 * GIB

Made = TypeVar("Made")


class Workspace:
    def __init__(self, build: Path, settings: Settings, scratch: Path, sockets: Path) -> None:
        self.build = build
        self.settings = settings
        self.generator = Generator(build / "lamella-load")
        self._scratch = scratch
        self._sockets = sockets
        self._serial = itertools.count()

    @contextmanager
    def directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as path:
            yield Path(path)
            self._set_fragmented_files_aside(Path(path))

    def lasting_directory(self) -> Path:
        """For what several rows share. It goes at the end of the run."""
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def new_socket(self) -> Path:
        return self._sockets / f"{next(self._serial)}.sock"

    def _set_fragmented_files_aside(self, directory: Path) -> None:
        """Under the mount option `discard`, removing one can take far longer than its sample."""
        if shutil.disk_usage(self._scratch).free < ROOM_TO_KEEP:
            return
        for path in files_under(directory):
            with suppress(OSError):  # Not every file system counts extents.
                large = path.lstat().st_blocks * 512 >= MANY_EXTENTS * BLOCK
                if large and count_extents(path) >= MANY_EXTENTS:
                    evict_file(path)
                    path.rename(self._scratch / f"spent-{next(self._serial)}")


def once(make: Callable[[Workspace], Made]) -> Callable[[Workspace], Made]:
    """For what several rows share. A failure is shared too, since it may have taken minutes."""

    @functools.cache
    def outcome(space: Workspace) -> Made | Exception:
        try:
            return make(space)
        except Exception as error:
            return error

    def shared(space: Workspace) -> Made:
        made = outcome(space)
        if isinstance(made, Exception):
            raise made
        return made

    return shared


@contextmanager
def open_workspace(
    build: Path, settings: Settings, parent: Path, *, keep: bool
) -> Iterator[Workspace]:
    # Sockets lie apart, because a path under the build directory may be too long for one.
    with tempfile.TemporaryDirectory(prefix="lamella-bench-") as sockets:
        scratch = Path(tempfile.mkdtemp(prefix="bench-scratch-", dir=parent))
        try:
            yield Workspace(build, settings, scratch, Path(sockets))
        finally:
            if keep and os.listdir(scratch):
                print(f"left to remove: {scratch}", file=sys.stderr)
            else:
                shutil.rmtree(scratch)
