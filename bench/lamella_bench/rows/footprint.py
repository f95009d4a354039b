"""What serving a disk costs the host: bytes to the device, CPU and memory."""

import os
import time
from contextlib import AbstractContextManager
from dataclasses import replace

from ..load import Load, fill
from ..results import Bound, Series
from ..settings import BLOCK, MIB, TIB
from ..subjects.disk import Disk
from ..subjects.lamella import LamellaDisk, lamella_disk
from ..subjects.qemu import EVERY_CONFIG, qemu_disk
from ..system import BenchError, bytes_written_under, cpu_nanoseconds, private_bytes, run
from ..workspace import Workspace
from .row import LAMELLA, QEMU, REQUEST_PATH, Measured, Row, best_config, interleave

ATTACHED = "newly attached"
LOADED = "after load"
HUGE_DISK = 8 * TIB


def _device_mebibytes(opened: AbstractContextManager[Disk]) -> float:
    with opened as disk:
        settings = disk.space.settings
        count = settings.scattered_writes
        disk.run(fill(settings.span, flush=True))
        os.sync()
        before = bytes_written_under(disk.directory)
        disk.run(Load("write", "shuffled", span=settings.span, requests=count, flush_every=16))
        written = bytes_written_under(disk.directory) - before
    if written < count * BLOCK:
        raise BenchError(f"only {written} bytes reached the device for {count} flushed blocks")
    return written / MIB


def _device_bytes(space: Workspace) -> Measured:
    config = best_config(
        EVERY_CONFIG, lambda config: _device_mebibytes(qemu_disk(space, config)), lowest=True
    )
    probes = {
        LAMELLA: lambda: _device_mebibytes(lamella_disk(space)),
        QEMU: lambda: _device_mebibytes(qemu_disk(space, config)),
    }
    measured = interleave(space, "MiB", probes)
    measured[QEMU].note = str(config)
    return measured


def _idle_cpu(space: Workspace) -> Measured:
    settings = space.settings
    measured: Measured = {}

    def probe(pid: int) -> float:
        before = cpu_nanoseconds(pid)
        time.sleep(settings.seconds)
        return (cpu_nanoseconds(pid) - before) / 1000 / settings.seconds

    def watch(pid: int) -> None:
        time.sleep(settings.seconds)  # The client has only just connected.
        measured.update(interleave(space, "us/s", {LAMELLA: lambda: probe(pid)}))

    with lamella_disk(space) as disk:
        disk.run(fill(settings.span, flush=True))
        disk.run(Load("mixed", depth=64, span=settings.span, seconds=settings.seconds))
        disk.run_during(Load("idle"), lambda: watch(disk.pid))
    return measured


def _most_memory_after_vhost_loads(disk: LamellaDisk) -> int:
    pid, settings = disk.pid, disk.space.settings
    # The same seed comes back to the same blocks, which makes them hot.
    scattered = Load("write", depth=64, span=HUGE_DISK, requests=settings.scattered_writes)
    loads = (
        fill(settings.span, flush=False),
        Load("mixed", depth=64, span=settings.span, seconds=settings.seconds),
        *(scattered,) * 2,
        *(replace(scattered, work="read"),) * 2,
    )
    sizes = []
    for load in loads:
        disk.run(load)
        sizes.append(private_bytes(pid))
    return max(sizes)


def _memory_after_nbd_load(disk: LamellaDisk) -> int:
    disk.stop()
    socket = disk.space.new_socket()
    disk.root.do("attach", disk.NAME, "--nbd", socket)
    for size, count in (("32M", "4"), ("256K", "1024")):
        shape = ("-s", size, "-c", count, "-d", "16")
        run("qemu-img", "bench", "-f", "raw", *shape, f"nbd+unix:///?socket={socket}")
    return private_bytes(disk.pid)


def _memory(space: Workspace) -> Measured:
    measured = {ATTACHED: Series("MiB"), LOADED: Series("MiB")}
    for _ in range(space.settings.rounds):
        with lamella_disk(space, HUGE_DISK) as disk:
            measured[ATTACHED].samples.append(private_bytes(disk.pid) / MIB)
            most = max(_most_memory_after_vhost_loads(disk), _memory_after_nbd_load(disk))
            measured[LOADED].samples.append(most / MIB)
    return measured


ROWS = (
    Row(
        "device-bytes",
        REQUEST_PATH,
        "Device bytes of scattered 4 KiB writes with flushes",
        _device_bytes,
        (Bound(LAMELLA, "at most", 1.5, QEMU), Bound(LAMELLA, "at most", 1, QEMU, "aim")),
    ),
    Row(
        "idle",
        REQUEST_PATH,
        "CPU time of an idle worker",
        _idle_cpu,
        (Bound(LAMELLA, "at most", 0),),
    ),
    Row(
        "memory",
        REQUEST_PATH,
        "A worker's private memory with page tables, 8 TiB disk",
        _memory,
        (Bound(ATTACHED, "at most", 2), Bound(LOADED, "at most", 16)),
    ),
)
