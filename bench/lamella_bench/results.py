"""What a run found, as kept in its JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Relation = Literal["at least", "at most", "under", "within", "exceeds by at most"]


@dataclass
class Series:
    """One subject's samples, or the reason why there are none."""

    unit: str
    samples: list[float] = field(default_factory=list)
    note: str = ""


@dataclass(frozen=True)
class Bound:
    """A limit on a subject's median: a multiple of the peer's if there is one, else in its unit.

    "within" holds for the ratio and for its inverse. "exceeds by at most" is a difference.
    """

    subject: str
    relation: Relation
    limit: float
    peer: str = ""
    # A target must be met. An "or" also meets the target before it. An aim is a wish.
    kind: Literal["target", "or", "aim"] = "target"


@dataclass
class RowResult:
    name: str
    table: str
    title: str
    bounds: list[Bound]
    series: dict[str, Series] = field(default_factory=dict)
    skipped: str = ""
    error: str = ""


@dataclass
class Results:
    conditions: dict[str, str]
    rows: list[RowResult] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return Results(saved["conditions"], [_row_from(row) for row in saved["rows"]])


def _row_from(saved: dict[str, Any]) -> RowResult:
    row = RowResult(**saved)
    row.bounds = [Bound(**bound) for bound in saved["bounds"]]
    row.series = {name: Series(**series) for name, series in saved["series"].items()}
    return row
