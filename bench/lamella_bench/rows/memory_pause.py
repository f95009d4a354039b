"""How long a guest stands still while its memory is captured."""

from functools import partial
from pathlib import Path

from ..results import Bound
from ..system import UnavailableError, run
from ..workspace import Workspace
from .row import LAMELLA, SNAPSHOTS, Measured, Row, interleave

COPY = "a copy to new memory"
RECOPY = "a copy to memory kept for it"
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def _pause(pages: str, space: Workspace) -> Measured:
    if pages == "huge" and (not HUGE_PAGES.exists() or "[never]" in HUGE_PAGES.read_text()):
        raise UnavailableError("needs transparent huge pages")

    def probe(way: str) -> float:
        return float(
            run(space.build / "lamella-pause", way, pages, str(space.settings.guest_memory))
        )

    ways = {LAMELLA: "fork", COPY: "copy", RECOPY: "recopy"}
    return interleave(space, "ms", {name: partial(probe, way) for name, way in ways.items()})


ROWS = tuple(
    Row(
        name,
        SNAPSHOTS,
        f"Pause to export 1 GiB of guest memory in {size} pages, with liblamella",
        partial(_pause, pages),
        (Bound(LAMELLA, "at most", 0.1, COPY), Bound(LAMELLA, "at most", 0.1, RECOPY, "aim")),
    )
    for name, pages, size in (
        ("memory-pause", "small", "4 KiB"),
        ("memory-pause-huge", "huge", "2 MiB"),
    )
)
