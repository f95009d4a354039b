"""What every row works with."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .load import Generator
from .settings import Settings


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

    def new_socket(self) -> Path:
        return self._sockets / f"{next(self._serial)}.sock"


@contextmanager
def open_workspace(build: Path, settings: Settings, parent: Path) -> Iterator[Workspace]:
    # Sockets lie apart, because a path under the build directory may be too long for one.
    with (
        tempfile.TemporaryDirectory(prefix="bench-scratch-", dir=parent) as scratch,
        tempfile.TemporaryDirectory(prefix="lamella-bench-") as sockets,
    ):
        yield Workspace(build, settings, Path(scratch), Path(sockets))
