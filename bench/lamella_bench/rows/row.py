"""What a row is, and the two steps that rows share: choosing QEMU's settings, and taking turns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ..results import Bound, Plot, Series
from ..subjects.qemu import Config
from ..workspace import Workspace

REQUEST_PATH = "Request path"
SNAPSHOTS = "Snapshots"
STORE = "Store"

LAMELLA = "Lamella"
QEMU = "QEMU"

Measured = dict[str, Series]


@dataclass(frozen=True)
class Row:
    name: str
    table: str
    title: str
    measure: Callable[[Workspace], Measured]
    bounds: tuple[Bound, ...]
    boots_guests: bool = False
    plot: Plot = ""
    # What else a reader of the figures must know, such as how far they were scaled down.
    caveat: Callable[[Workspace], str] | None = None


def interleave(space: Workspace, unit: str, probes: Mapping[str, Callable[[], float]]) -> Measured:
    """Each round takes one sample of every subject, and starts with a different one."""
    measured = {name: Series(unit) for name in probes}
    order = list(probes)
    for _ in range(space.settings.rounds):
        for name in order:
            measured[name].samples.append(probes[name]())
        order.append(order.pop(0))
    return measured


def best_config(
    configs: Iterable[Config], probe: Callable[[Config], float], *, lowest: bool = False
) -> Config:
    """The pre-round: one sample of each, which does not count."""
    return min(configs, key=probe) if lowest else max(configs, key=probe)
