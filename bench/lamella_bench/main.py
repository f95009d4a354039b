"""The command line of bench/run.py."""

import argparse
import os
import platform
import re
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from .report import render
from .results import Results, RowResult
from .rows import ROWS
from .rows.row import Row
from .settings import MIB, QUICK, Settings
from .system import BenchError, UnavailableError, deadline, need, run
from .workspace import Workspace, open_workspace

PATIENCE_PER_ROUND = 300


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measures Lamella beside its peers.")
    add = parser.add_argument
    names = [row.name for row in ROWS]
    add("--build", type=Path, default=Path("build"), metavar="DIR", help="where the programs are")
    add("--quick", action="store_true", help="small sizes and short samples")
    add("--only", nargs="+", choices=names, default=names, metavar="ROW", help=", ".join(names))
    add("--rounds", type=int, metavar="N", help="samples for each subject (default: 5)")
    add("--scratch", type=Path, metavar="DIR", help="where the disks go (default: --build)")
    add("--json", type=Path, metavar="FILE", help="the results (default: bench.json in --build)")
    add("--report", action="store_true", help="measure nothing, and print the saved results")
    add("--markdown", action="store_true", help="print Markdown tables")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def _check_programs(build: Path) -> None:
    for program in ("lamella", "lamella-load", "lamella-ceiling"):
        if not (build / program).is_file():
            raise BenchError(f"{build / program} is missing; run make bench")
    need("qemu-storage-daemon", "qemu-storage-daemon; install qemu-system-common")
    need("qemu-img", "qemu-img; install qemu-utils")


def _conditions(settings: Settings, scratch: Path) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1024 * MIB)
    file_system = run("findmnt", "--noheadings", "--output", "FSTYPE", "--target", scratch)
    return {
        "Host": f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()})"
        f", {memory:.0f} GiB, Linux {platform.release()}, {file_system.split()[-1]}",
        "Peer": run("qemu-storage-daemon", "--version").partition(" (")[0].splitlines()[0],
        "Settings": f"{settings.rounds} rounds, samples of {settings.seconds} s, "
        f"{settings.span // MIB} MiB span, {settings.backlog // MIB} MiB backlog and base file, "
        f"{settings.change // MIB} MiB change, chain of {settings.snapshots}",
    }


def _measure_row(row: Row, space: Workspace) -> RowResult:
    result = RowResult(row.name, row.table, row.title, list(row.bounds))
    print(f"{row.name}: ", end="", file=sys.stderr, flush=True)
    start = time.monotonic()
    try:
        os.sync()
        with deadline(PATIENCE_PER_ROUND * space.settings.rounds):
            result.series = row.measure(space)
    except UnavailableError as reason:
        result.skipped = str(reason)
    except (BenchError, OSError) as error:
        result.error = str(error)
    print(result.error or f"{time.monotonic() - start:.0f} s", file=sys.stderr)
    return result


def _measure(arguments: argparse.Namespace, destination: Path) -> None:
    build = arguments.build.resolve()
    scratch = (arguments.scratch or build).resolve()
    settings = QUICK if arguments.quick else Settings()
    settings = replace(settings, rounds=arguments.rounds or settings.rounds)
    _check_programs(build)
    with open_workspace(build, settings, scratch) as space:
        results = Results(_conditions(settings, scratch))
        if arguments.quick:
            results.conditions["Quick run"] = "the targets were set for the full sizes"
        for row in ROWS:
            if row.name in arguments.only:
                results.rows.append(_measure_row(row, space))
                results.save(destination)


def main() -> int:
    arguments = _parse_arguments()
    saved = arguments.json or arguments.build / "bench.json"
    # Unwinding stops the back ends and removes the scratch files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if not arguments.report:
            _measure(arguments, saved)
        results = Results.load(saved)
    except (BenchError, UnavailableError, OSError, ValueError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    print(render(results, markdown=arguments.markdown))
    return 1 if any(row.error for row in results.rows) else 0
