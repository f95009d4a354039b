#!/usr/bin/env python3
"""Checks C++ a target at a time, which parses the headers once instead of once for each file.

The files of a target are joined into one text. Including them would not do, since some of
clang-tidy's checks look only at the main file.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
BUILD = TOP / "build" / "lint"
# A change of macro makes readability-duplicate-include forget what it has seen.
SEPARATOR = "#define NEXT_FILE\n#undef NEXT_FILE\n"


@dataclass
class Unit:
    target: str
    flags: list[str]
    sources: list[Path] = field(default_factory=list)

    def check(self, program: list[str]) -> tuple[bool, str]:
        """Runs the program on the joined text. Its output is made to name the real files."""
        joined = BUILD / "units" / f"{self.target}.cpp"
        joined.parent.mkdir(exist_ok=True)
        origins: list[str] = []
        with joined.open("w") as out:
            for source in self.sources:
                text = source.read_text() + SEPARATOR
                out.write(text)
                name = source.relative_to(TOP)
                origins += [f"{name}:{line + 1}" for line in range(text.count("\n"))]
        folders = [f"-iquote{folder}" for folder in sorted({s.parent for s in self.sources})]
        command = [str(joined) if word == "FILE" else word for word in program]
        done = subprocess.run(
            [*command, *self.flags, *folders], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output = re.sub(
            re.escape(str(joined)) + r":(\d+)",
            lambda place: origins[int(place[1]) - 1],
            done.stdout.decode(errors="replace"),
        )
        # The numbers in the margin are those of the joined text.
        return done.returncode == 0, re.sub(r"(?m)^ *\d* \| ", "    ", output)


def units_with(paths: list[Path]) -> list[Unit]:
    """The targets that have a file under the paths, largest first."""
    units: dict[str, Unit] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.suffix != ".cpp":
            continue
        words = shlex.split(entry["command"])
        output = words.index("-o")
        target = re.findall(r"CMakeFiles/([^/]+)\.dir/", words[output + 1])[0]
        units.setdefault(target, Unit(target, words[1:output])).sources.append(source)
    chosen = [
        unit
        for unit in units.values()
        if any(source.is_relative_to(path) for source in unit.sources for path in paths)
    ]
    return sorted(chosen, key=lambda unit: -len(unit.sources))


def main() -> int:
    programs = {
        "tidy": ["clang-tidy-22", "--quiet", f"--config-file={TOP}/.clang-tidy", "FILE", "--"],
        "syntax": ["c++", "-fsyntax-only", "-Werror", "FILE"],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=programs)
    parser.add_argument("paths", nargs="*", type=lambda path: Path(path).resolve(), default=[TOP])
    arguments = parser.parse_args()
    units = units_with(arguments.paths)
    if arguments.check == "syntax":
        units = [unit for unit in units if len(unit.sources) > 1]
    passed = True
    with ThreadPoolExecutor(int(os.environ.get("JOBS", "1"))) as pool:
        for clean, output in pool.map(lambda unit: unit.check(programs[arguments.check]), units):
            passed &= clean
            print(output, end="", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
