"""The daemon's memory while a large snapshot goes to S3 and comes back."""

import random
import subprocess
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

from ..results import Bound, Series
from ..settings import BLOCK, MIB
from ..subjects.archivers import CACHE
from ..subjects.lamella import Root, lamella_root
from ..subjects.minio import BUCKET_URL, minio
from ..system import BenchError, child, failure_of, need, private_bytes, run
from ..workspace import Workspace
from .row import STORE, Measured, Row

PUBLISH, PULL = "push", "pull --full"
DISK, SNAPSHOT = "disk", "disk@full"
PIECE = 64 * MIB


def _pieces(size: int) -> Iterator[bytearray]:
    """No two blocks are equal. Noise fills buffers, and what compresses well fills indexes."""
    piece = bytearray(random.Random(1).randbytes(PIECE // 4).ljust(PIECE, b"x"))
    first_words, blocks = memoryview(piece).cast("Q")[:: BLOCK // 8], PIECE // BLOCK
    for first in range(0, size // BLOCK, blocks):
        first_words[:] = memoryview(array("Q", range(first, first + blocks)))
        yield piece


@contextmanager
def _served(space: Workspace, root: Root, ref: str) -> Iterator[str]:
    socket = space.new_socket()
    root.do("attach", ref, "--nbd", socket)
    yield f"nbd+unix:///?socket={socket}"
    root.do("detach", ref, "--force")


def _fill(space: Workspace, root: Root) -> None:
    root.do("create", DISK, "--size", str(space.settings.published), "--local")
    with (
        _served(space, root, DISK) as uri,
        subprocess.Popen(["nbdcopy", "-", uri], stdin=subprocess.PIPE) as copier,
    ):
        assert copier.stdin is not None
        copier.stdin.writelines(_pieces(space.settings.published))
    if copier.returncode != 0:
        raise BenchError("nbdcopy could not fill the disk")
    root.snapshot(SNAPSHOT)


def _check(space: Workspace, root: Root) -> None:
    with (
        _served(space, root, SNAPSHOT) as uri,
        subprocess.Popen(["nbdcopy", uri, "-"], stdout=subprocess.PIPE) as copier,
    ):
        assert copier.stdout is not None
        if any(copier.stdout.read(PIECE) != piece for piece in _pieces(space.settings.published)):
            raise BenchError("the pulled snapshot differs from the published one")


def _peak(space: Workspace, root: Root, s3: dict[str, str], *arguments: str) -> Series:
    lamella = (root.program, "--root", root.path)
    run(*lamella, "store", "set", BUCKET_URL, *CACHE, env=s3)
    daemon, peak, start = int(root.ask("status")["pid"]), 0, time.perf_counter()
    with child(*lamella, *arguments) as client:
        while client.poll() is None:
            peak = max(peak, private_bytes(daemon))
            time.sleep(0.005)
        if client.returncode != 0:
            raise failure_of(client)
    size = space.settings.published / MIB
    speed = size / (time.perf_counter() - start)
    return Series("MiB", [peak / MIB], f"{size:,.0f} MiB at {speed:,.0f} MiB/s")


def _memory(space: Workspace) -> Measured:
    need("nbdcopy", "libnbd-bin")
    with lamella_root(space) as second:
        with minio(space) as s3:
            with lamella_root(space) as first:
                _fill(space, first)
                measured = {PUBLISH: _peak(space, first, s3, "push", SNAPSHOT)}
            measured[PULL] = _peak(space, second, s3, "pull", SNAPSHOT, "--full")
        # With the server gone, a pull that left anything to be fetched later fails here.
        _check(space, second)
    return measured


ROWS = (
    Row(
        "store-memory",
        STORE,
        "Peak private memory of the daemon, with S3",
        _memory,
        (Bound(PUBLISH, "under", 256), Bound(PULL, "under", 256)),
    ),
)
