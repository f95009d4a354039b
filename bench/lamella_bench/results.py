"""What the runs found, as kept in a JSON file that each of them adds to."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from .system import BenchError

VERSION = 2

Relation = Literal["at least", "at most", "under", "within", "exceeds by at most", "level with"]
Plot = Literal["", "curves", "timeline"]


@dataclass
class Series:
    """One subject's samples, or the reason why there are none."""

    unit: str
    samples: list[float] = field(default_factory=list)
    note: str = ""
    # The line of the row's plot that it belongs to. Of curves, it is the point at `x`. Of a
    # timeline it is the whole line, a sample for each second, with snapshots at the `marks`.
    curve: str = ""
    x: float = 0
    marks: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Bound:
    """A limit on a subject's median: a multiple of the peer's if there is one, else in its unit.

    "within" holds for the ratio and for its inverse. "exceeds by at most" is a difference.
    "level with" is for rates, and holds from the lowest of the peer's samples upwards.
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
    # The host, the peer, the settings and the date.
    conditions: dict[str, str] = field(default_factory=dict)
    caveat: str = ""
    plot: Plot = ""
    seconds: float = 0


def load(path: Path) -> list[RowResult]:
    try:
        saved = json.loads(path.read_text())
        if saved.get("version", 1) > VERSION:
            raise BenchError(f"{path} is from a newer version; give another --json")
        # Version 1 had one set of conditions for all rows.
        shared = {"conditions": saved.get("conditions", {})}
        return [_row_from(shared | row) for row in saved["rows"]]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise BenchError(f"{path} holds no results ({error}); give another --json") from error


def add(path: Path, row: RowResult) -> None:
    """Replaces the row of that name, and keeps all others."""
    rows = {kept.name: kept for kept in (load(path) if path.exists() else [])} | {row.name: row}
    saved = {"version": VERSION, "rows": [asdict(kept) for kept in rows.values()]}
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(saved, indent=1) + "\n")
    partial.replace(path)


def _row_from(saved: dict[str, Any]) -> RowResult:
    row = RowResult(**saved)
    row.bounds = [Bound(**bound) for bound in saved["bounds"]]
    row.series = {name: Series(**series) for name, series in saved["series"].items()}
    return row
