"""From samples to verdicts."""

import math
from dataclasses import dataclass
from statistics import median

from .results import Bound, Series


@dataclass(frozen=True)
class Summary:
    median: float
    lowest: float
    highest: float


def summarize(series: Series) -> Summary:
    return Summary(median(series.samples), min(series.samples), max(series.samples))


def ratio(subject: float, peer: float) -> float:
    if peer == 0:
        return math.inf if subject else 1.0
    return subject / peer


def figure(bound: Bound, series: dict[str, Series]) -> float | None:
    """What the bound's limit applies to. None if one side has no samples."""
    sides = [series[name].samples for name in (bound.subject, bound.peer) if name]
    if not all(sides):
        return None
    medians = [median(samples) for samples in sides]
    if not bound.peer:
        return medians[0]
    if bound.relation == "exceeds by at most":
        return medians[0] - medians[1]
    return ratio(medians[0], medians[1])


def holds(bound: Bound, series: dict[str, Series]) -> bool | None:
    value = figure(bound, series)
    if value is None:
        return None
    if bound.relation == "at least":
        return value >= bound.limit
    if bound.relation == "level with":
        lowest = summarize(series[bound.peer]).lowest
        return summarize(series[bound.subject]).median >= bound.limit * lowest
    if bound.relation == "under":
        return value < bound.limit
    if bound.relation == "within":
        return 1 / bound.limit <= value <= bound.limit
    return value <= bound.limit


def verdicts(bounds: list[Bound], series: dict[str, Series]) -> list[str]:
    """One for each bound. A target's verdict takes in the alternatives that follow it."""
    words: list[str] = []
    target = 0
    for bound in bounds:
        held = holds(bound, series)
        if bound.kind == "or":
            words.append("")
            if held:
                words[target] = "met"
        elif held is None:
            target = len(words)
            words.append("not judged")
        elif bound.kind == "aim":
            words.append("reached" if held else "not reached")
        else:
            target = len(words)
            words.append("met" if held else "missed")
    return words
