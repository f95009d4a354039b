"""Lamella's ways to read, beside each other. These rows set the defaults."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from ..load import Load, fill
from ..results import Bound
from ..subjects.disk import Disk
from ..subjects.lamella import lamella_disk
from ..workspace import Workspace
from .row import Measured, Row, interleave
from .throughput import READS, cold_speed, warm_speed

SECTION = "Engines"
DEFAULT = "default"
ENGINES = {DEFAULT: "", "mmap": "engine = mmap", "uring": "engine = uring"}
CACHES = {DEFAULT: "", "with the read cache": "read_cache = on"}
WALK = Load("read", "sequential")


def _compare(
    settings: Mapping[str, str], probe: Callable[[Disk], float], space: Workspace
) -> Measured:
    with ExitStack() as stack:
        probes = {}
        for name, setting in settings.items():
            disk = stack.enter_context(lamella_disk(space))
            disk.run(fill(space.settings.span, flush=True))
            disk.snapshot()
            disk.stop()
            (disk.root.path / "lamella.conf").write_text(setting)
            disk.root.do("shutdown")
            disk.start()
            probes[name] = partial(probe, disk)
        return interleave(space, "k/s", probes)


def _row(name: str, title: str, settings: Mapping[str, str], probe: Callable[[Disk], float]) -> Row:
    others = [other for other in settings if other != DEFAULT]
    bounds = tuple(Bound(DEFAULT, "at least", 1, other, "aim") for other in others)
    return Row(name, SECTION, title, partial(_compare, settings, probe), bounds)


ROWS = (
    _row(
        "engine-cached", "4 KiB random read, depth 64, cached", ENGINES, partial(warm_speed, READS)
    ),
    _row("engine-cold", "4 KiB random read, depth 64, cold", ENGINES, cold_speed),
    _row(
        "walk-cached", "4 KiB reads in sequence, depth 1, cached", CACHES, partial(warm_speed, WALK)
    ),
    _row(
        "walk-cold",
        "4 KiB reads in sequence, depth 1, cold",
        CACHES,
        partial(cold_speed, load=WALK),
    ),
)
