"""Publishing a family of images and pulling it: speed, and bytes stored."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from ..results import Bound, Series
from ..settings import MIB
from ..subjects.archivers import Archiver, LamellaStore, Transfer, peers
from ..subjects.family import Family, Member, image_family
from ..system import files_under, milliseconds_of, run
from ..workspace import Workspace, once
from .row import LAMELLA, STORE, Measured, Row

PEERS = ("restic", "casync")


@dataclass(frozen=True)
class Speed:
    """In MiB of the members' data a second."""

    images: float
    family: float


@dataclass(frozen=True)
class Sample:
    publish: Speed
    pull: Speed
    stored_mib: float


@dataclass(frozen=True)
class Contest:
    data_mib: float
    # One sample of every setting.
    trials: dict[Archiver, Sample]
    # A sample for each round, of the settings that were quickest at something.
    rounds: dict[Archiver, list[Sample]]


def _data_mib(members: list[Member]) -> float:
    return sum(member.data_bytes for member in members) / MIB


def _speed(transfer: Transfer, family: Family, place: Path) -> Speed:
    def durably(members: list[Member]) -> None:
        transfer(members)
        run("sync", "--file-system", place)

    os.sync()
    images = milliseconds_of(lambda: durably(family.images)) / 1000
    forks = milliseconds_of(lambda: durably(family.forks)) / 1000
    return Speed(_data_mib(family.images) / images, _data_mib(family.members) / (images + forks))


def _sample(space: Workspace, family: Family, archiver: Archiver, *, check: bool) -> Sample:
    with space.directory() as place, space.directory() as into:
        store = place / "store"
        with archiver.publisher(store) as transfer:
            publish = _speed(transfer, family, place)
        stored = sum(path.stat().st_size for path in files_under(store))
        with archiver.fetcher(store, into, as_raw=check) as transfer:
            pull = _speed(transfer, family, place)
        for member in family.members if check else []:
            run("cmp", member.raw, into / member.raw.name)
    return Sample(publish, pull, stored / MIB)


def _finalists(trials: dict[Archiver, Sample]) -> list[Archiver]:
    chosen = []
    for program in (LAMELLA, *PEERS):
        own = [archiver for archiver in trials if archiver.program == program]
        chosen.append(max(own, key=lambda archiver: trials[archiver].publish.family))
        chosen.append(max(own, key=lambda archiver: trials[archiver].pull.family))
    return list(dict.fromkeys(chosen))


@once
def _contest(space: Workspace) -> Contest:
    """All the rows here report on this one run."""
    with space.directory() as scratch:
        others = peers(scratch)
        with image_family(space) as family:
            everyone = [LamellaStore(space, family), *others]
            trials = {one: _sample(space, family, one, check=True) for one in everyone}
            order = _finalists(trials)
            rounds: dict[Archiver, list[Sample]] = {archiver: [] for archiver in order}
            for _ in range(min(space.settings.rounds, space.settings.most_family_rounds)):
                for archiver in order:
                    rounds[archiver].append(_sample(space, family, archiver, check=False))
                order.append(order.pop(0))
            return Contest(_data_mib(family.members), trials, rounds)


def _speed_row(name: str, title: str, figure: Callable[[Sample], float]) -> Row:
    def measure(space: Workspace) -> Measured:
        best: Measured = {}
        for archiver, samples in _contest(space).rounds.items():
            series = Series("MiB/s", [figure(sample) for sample in samples], archiver.settings)
            other = best.get(archiver.program, series)
            best[archiver.program] = max(series, other, key=lambda one: median(one.samples))
        return best

    return Row(name, STORE, title, measure, tuple(Bound(LAMELLA, "at least", 1, p) for p in PEERS))


def _stored(space: Workspace) -> Measured:
    contest = _contest(space)
    measured: Measured = {}
    # The smallest setting of a program comes first, and stands for it.
    for program in (LAMELLA, *PEERS):
        own = [pair for pair in contest.trials.items() if pair[0].program == program]
        for archiver, trial in sorted(own, key=lambda pair: pair[1].stored_mib):
            samples = [sample.stored_mib for sample in contest.rounds.get(archiver, [trial])]
            if program in measured:
                measured[f"{program} ({archiver.settings})"] = Series("MiB", samples)
            else:
                measured[program] = Series("MiB", samples, archiver.settings)
    return measured | {"the members' data": Series("MiB", [contest.data_mib])}


ROWS = (
    _speed_row("publish", "Publishing images and forks", lambda sample: sample.publish.family),
    _speed_row("publish-images", "Publishing the images alone", lambda one: one.publish.images),
    _speed_row("pull", "Pulling images and forks in full", lambda sample: sample.pull.family),
    _speed_row("pull-images", "Pulling the images alone", lambda sample: sample.pull.images),
    Row(
        "store-bytes",
        STORE,
        "Bytes stored for images and forks",
        _stored,
        tuple(Bound(LAMELLA, "under", 1, peer) for peer in PEERS),
    ),
)
