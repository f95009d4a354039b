"""Importing a container image: time, how that grows with the files, and memory."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ..results import Bound
from ..settings import MIB
from ..subjects.containers import debian_layer, small_files_layer, unpack_and_format, write_layout
from ..subjects.lamella import lamella_root
from ..system import (
    BenchError,
    UnavailableError,
    child,
    failure_of,
    milliseconds_of,
    need,
    private_bytes,
)
from ..workspace import Workspace
from .row import LAMELLA, Measured, Row, interleave

IMPORT = "Import"
UMOCI = "umoci unpack, mke2fs"
UMOCI_RAW = "umoci raw unpack, mke2fs"
FEW = "a tenth of the files"
MANY = "all the files"


def _our_milliseconds(space: Workspace, layout: Path) -> float:
    with lamella_root(space) as root:
        os.sync()
        return milliseconds_of(lambda: root.do("import", layout, "image"))


def _peer_milliseconds(space: Workspace, layout: Path, *, raw: bool) -> float:
    with space.directory() as directory:
        os.sync()
        return milliseconds_of(lambda: unpack_and_format(layout, directory, raw=raw))


def _debian(space: Workspace) -> Measured:
    need("umoci", "umoci")
    with space.directory() as directory:
        layout = write_layout(directory, [debian_layer(space)])
        probes = {
            LAMELLA: lambda: _our_milliseconds(space, layout),
            UMOCI: lambda: _peer_milliseconds(space, layout, raw=False),
            UMOCI_RAW: lambda: _peer_milliseconds(space, layout, raw=True),
        }
        return interleave(space, "ms", probes)


def _growth(space: Workspace) -> Measured:
    count = space.settings.image_files
    with space.directory() as directory:
        few = write_layout(directory / "few", [small_files_layer(count // 10)])
        many = write_layout(directory / "many", [small_files_layer(count)])
        probes = {
            MANY: lambda: _our_milliseconds(space, many),
            FEW: lambda: _our_milliseconds(space, few),
        }
        measured = interleave(space, "ms", probes)
    measured[MANY].note = f"{count:,}"
    return measured


def _importer_of(daemon: int) -> int | None:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            text = (process / "status").read_text(errors="replace")
            if text.startswith("Name:\tlamella-import\n") and f"\nPPid:\t{daemon}\n" in text:
                return int(process.name)
    return None


def _peak_mebibytes(space: Workspace, layout: Path) -> float:
    with lamella_root(space) as root:
        daemon, importer, peak = int(root.ask("status")["pid"]), None, 0
        with child(root.program, "--root", root.path, "import", layout, "image") as client:
            while client.poll() is None:
                if importer := importer or _importer_of(daemon):
                    with suppress(OSError, UnavailableError):  # It has ended.
                        peak = max(peak, private_bytes(daemon) + private_bytes(importer))
                time.sleep(0.002)
            if client.returncode != 0:
                raise failure_of(client)
    if peak == 0:
        raise BenchError("the import ended before its memory was read")
    return peak / MIB


def _memory(space: Workspace) -> Measured:
    count = space.settings.image_files
    with space.directory() as directory:
        layout = write_layout(directory, [debian_layer(space), small_files_layer(count)])
        measured = interleave(space, "MiB", {LAMELLA: lambda: _peak_mebibytes(space, layout)})
    measured[LAMELLA].note = f"Debian and {count:,} files"
    return measured


ROWS = (
    Row(
        "import",
        IMPORT,
        "A Debian image to ext4",
        _debian,
        (Bound(LAMELLA, "at most", 0.5, UMOCI), Bound(LAMELLA, "at most", 0.5, UMOCI_RAW, "aim")),
    ),
    Row(
        "import-growth",
        IMPORT,
        "Ten times the files",
        _growth,
        (Bound(MANY, "at most", 12, FEW),),
    ),
    Row(
        "import-memory",
        IMPORT,
        "Peak private memory of the daemon and the importer",
        _memory,
        (Bound(LAMELLA, "at most", 256),),
    ),
)
