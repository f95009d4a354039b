"""What a row is, and the two steps that rows share: choosing QEMU's settings, and taking turns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ..results import Bound, Plot, Series
from ..subjects.guest import describe_scale
from ..subjects.qemu import Config
from ..workspace import Workspace

REQUEST_PATH = "Request path"
SNAPSHOTS = "Snapshots"
STORE = "Store"
GUESTS = "Guests"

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


def in_guests(
    name: str, title: str, measure: Callable[[Workspace], Measured], *bounds: Bound, plot: Plot = ""
) -> Row:
    """One of the published experiments."""
    return Row(
        name, GUESTS, title, measure, bounds, boots_guests=True, plot=plot, caveat=describe_scale
    )


def _turns(space: Workspace, subjects: Iterable[str]) -> Iterator[str]:
    """Each round has every subject, and starts with a different one."""
    order = list(subjects)
    for _ in range(space.settings.rounds):
        yield from order
        order.append(order.pop(0))


def interleave(space: Workspace, unit: str, probes: Mapping[str, Callable[[], float]]) -> Measured:
    measured = {name: Series(unit) for name in probes}
    for name in _turns(space, probes):
        measured[name].samples.append(probes[name]())
    return measured


def interleave_several(
    space: Workspace,
    units: Mapping[str, str],
    probes: Mapping[str, Callable[[], Mapping[str, float]]],
) -> dict[str, Measured]:
    """For probes that give several figures at a time. The result is by figure, then by subject."""
    measured = {figure: {name: Series(unit) for name in probes} for figure, unit in units.items()}
    for name in _turns(space, probes):
        for figure, sample in probes[name]().items():
            measured[figure][name].samples.append(sample)
    return measured


def best_config(
    configs: Iterable[Config], probe: Callable[[Config], float], *, lowest: bool = False
) -> Config:
    """The pre-round: one sample of each, which does not count."""
    return min(configs, key=probe) if lowest else max(configs, key=probe)
