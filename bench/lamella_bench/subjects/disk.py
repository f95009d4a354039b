"""What all vhost-user back ends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from ..load import Load, Tally
from ..system import evict
from ..workspace import Workspace


class Disk(ABC):
    """A disk served on `socket`. Its files, and no other disk's, lie in `directory`."""

    def __init__(self, space: Workspace, directory: Path) -> None:
        self.space = space
        self.directory = directory
        self.socket = space.new_socket()

    @property
    @abstractmethod
    def pid(self) -> int:
        """The process that serves requests."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def stop(self) -> None: ...

    def run(self, load: Load) -> Tally:
        return self.space.generator.run(self.socket, load)

    def run_during(self, load: Load, action: Callable[[], object]) -> Tally:
        return self.space.generator.run_during(self.socket, load, action)

    def restart_cold(self) -> None:
        self.stop()
        evict(self.directory)
        self.start()
