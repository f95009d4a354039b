"""The published fio jobs, in a guest and on the bare host."""

import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..load import Load
from ..results import Series
from ..settings import GIB, MIB
from ..subjects.file_systems import make_ext4
from ..subjects.guest import Guest, firecracker_guest, need_firecracker, scale_down
from ..subjects.guest_disks import LAMELLA, guest_disks, machines
from ..system import BenchError, UnavailableError, need, run
from ..workspace import Workspace, once
from .row import Measured, in_guests, interleave_several

FULL_SECONDS = 10
FIRECRACKER_ENGINES = ("Sync", "Async")


@dataclass(frozen=True)
class Job:
    title: str
    options: str
    # Where its figure stands in fio's terse output, version 3, and what makes that into the unit.
    field: int
    divisor: int
    unit: str


JOBS = {
    "fio-read": Job("4 KiB random read", "--rw=randread --bs=4k", 7, 1000, "k/s"),
    "fio-write": Job("4 KiB random write", "--rw=randwrite --bs=4k", 48, 1000, "k/s"),
    "fio-sequential": Job("1 MiB sequential write", "--rw=write --bs=1m", 47, 1024, "MiB/s"),
}

# Runs fio with these arguments, on a file of its own.
Runner = Callable[[list[str]], str]


def _copy_fio(tree: Path) -> str:
    """The host's, with its libraries. Returns the command that runs it in the guest."""
    fio = need("fio", "fio")
    libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", run("ldd", fio))]
    tree.mkdir()
    for file in (fio, *libraries):
        shutil.copy(file, tree)
    loader = next(path.name for path in libraries if path.name.startswith("ld-"))
    return f"/disk/{loader} --library-path /disk /disk/fio"


def _common_options(space: Workspace) -> list[str]:
    size = GIB // scale_down(space) // MIB
    return ["--thread", "--minimal", "--terse-version=3", "--direct=1", f"--size={size}m"]


def _sample(space: Workspace, fio: Runner) -> dict[str, float]:
    """One process runs the jobs in turn, since an emulated guest is slow to start it."""
    milliseconds = FULL_SECONDS * 1000 // scale_down(space)
    words = ["--iodepth=64", "--time_based", f"--runtime={milliseconds}ms", "--stonewall"]
    for name, job in JOBS.items():
        words += [f"--name={name}", *job.options.split()]
    output = fio([*_common_options(space), *words])
    lines = {
        line.split(";")[2]: line.split(";") for line in output.splitlines() if line[:2] == "3;"
    }
    if lines.keys() != JOBS.keys():
        raise BenchError(f"fio printed {output[:500]}")
    return {name: float(lines[name][job.field]) / job.divisor for name, job in JOBS.items()}


def _in_guest(guest: Guest, command: str, words: list[str]) -> str:
    return guest.do(f"{command} --ioengine=posixaio --filename=/disk/file {shlex.join(words)}")


def _on_host(file: Path, engine: str, words: list[str]) -> str:
    name = str(file).replace(":", r"\:")
    return run("fio", f"--ioengine={engine}", f"--filename={name}", *words)


def _firecracker_guests(space: Workspace, stack: ExitStack, image: Path) -> dict[str, Guest]:
    need_firecracker(space)
    disks = stack.enter_context(guest_disks(space, image, Load("mixed", depth=64)))
    drives = {LAMELLA: {"socket": str(disks[LAMELLA].socket)}}
    for engine in FIRECRACKER_ENGINES:
        file = stack.enter_context(space.directory()) / "disk.raw"
        run("cp", "--reflink=never", image, file)
        drives[engine] = {"path_on_host": str(file), "io_engine": engine}
    return {
        f"Firecracker, {name}": stack.enter_context(firecracker_guest(space, drive, GIB))
        for name, drive in drives.items()
    }


@once
def _all_jobs(space: Workspace) -> dict[str, Measured]:
    skipped: Measured = {}
    with ExitStack() as stack:
        directory = stack.enter_context(space.directory())
        command = _copy_fio(directory / "tree")
        image = make_ext4(directory / "image", 2 * GIB, directory / "tree")
        disks = stack.enter_context(guest_disks(space, image, Load("mixed", depth=64)))
        booted = stack.enter_context(machines(space, disks, GIB))
        guests = {name: machine.guest for name, machine in booted.items()}
        try:
            guests |= _firecracker_guests(space, stack, image)
        except UnavailableError as reason:
            skipped["Firecracker: Lamella, Sync and Async"] = Series("", note=str(reason))
        runners: dict[str, Runner] = {
            name: partial(_in_guest, guest, command) for name, guest in guests.items()
        }
        for engine in ("posixaio", "io_uring"):
            runners[f"the bare host, {engine}"] = partial(_on_host, directory / "file", engine)
        for fio in runners.values():
            fio([*_common_options(space), "--name=fill", "--rw=write", "--bs=1m", "--end_fsync=1"])
        units = {name: job.unit for name, job in JOBS.items()}
        probes = {name: partial(_sample, space, fio) for name, fio in runners.items()}
        measured = interleave_several(space, units, probes)
    for subjects in measured.values():
        for name, disk in disks.items():
            subjects[name] = replace(subjects[name], note=disk.note)
    return {job: subjects | skipped for job, subjects in measured.items()}


def _one_job(name: str, space: Workspace) -> Measured:
    return _all_jobs(space)[name]


ROWS = tuple(
    in_guests(name, f"fio, {job.title}, depth 64", partial(_one_job, name))
    for name, job in JOBS.items()
)
