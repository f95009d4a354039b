"""Asking the API about a host that has very many snapshots."""

import http.client
import json
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

from ..results import Bound
from ..subjects.crowded_catalog import fill_catalog
from ..subjects.lamella import Root, lamella_root
from ..system import BenchError, milliseconds_of
from ..workspace import Workspace
from .row import Measured, Row, interleave

MANY = "100,000 snapshots"
FEW = "100 snapshots"
CALLS = 30


def _get(root: Root, target: str) -> Any:
    connection = http.client.HTTPConnection("lamella")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(str(root.path / "run" / "api.sock"))
        connection.request("GET", f"/v1/{target}")
        return json.load(connection.getresponse())


def _sample(root: Root, target: str, items: int | None) -> float:
    answer = _get(root, target)
    if "error" in answer or (items is not None and len(answer["items"]) != items):
        raise BenchError(f"{target} gave {answer}")
    return median(milliseconds_of(lambda: _get(root, target)) for _ in range(CALLS))


def _compare(target: str, items: int | None, space: Workspace) -> Measured:
    probes: dict[str, Callable[[], float]] = {}
    with ExitStack() as stack:
        for name, count in {MANY: space.settings.listed, FEW: 100}.items():
            root = stack.enter_context(lamella_root(space))
            root.do("shutdown")
            fill_catalog(root.path, count)
            root.do("status")
            probes[name] = partial(_sample, root, target, items)
        return interleave(space, "ms", probes)


def _row(name: str, title: str, target: str, items: int | None = None) -> Row:
    bounds = (Bound(MANY, "at most", 2, FEW),)
    return Row(name, "Listings", title, partial(_compare, target, items), bounds)


ROWS = (
    _row("page", "A page of 50 names, from the middle", "list?limit=50&cursor=d5", 50),
    _row(
        "page-filtered",
        "A page of 10 snapshots that have two labels",
        "list?limit=10&kind=snapshot&label=step&label=team=9",
        10,
    ),
    _row("status", "The daemon's status", "status"),
)
