"""Finding the one file that changed."""

from collections.abc import Callable
from pathlib import Path

from ..results import Bound
from ..subjects.file_systems import mounted_ext4
from ..subjects.lamella import Root, lamella_root
from ..system import BenchError, milliseconds_of, run
from ..workspace import Workspace
from .row import LAMELLA, Measured, Row, interleave

MOUNTS = "diff -rq of two mounts"
FILES_PER_DIRECTORY = 100
CHANGED = "0/0"


def _make_tree(top: Path, files: int) -> None:
    for index in range(files):
        directory, name = divmod(index, FILES_PER_DIRECTORY)
        if name == 0:
            (top / str(directory)).mkdir(parents=True)
        (top / f"{directory}/{name}").write_text(f"{index:1000}")


def _ask_lamella(root: Root) -> None:
    paths = [change["path"] for change in root.ask("diff", "base", "disk", "--files")["changes"]]
    if paths != ["/0", f"/{CHANGED}"]:
        raise BenchError(f"diff --files found {paths}")


def _compare_trees(before: Path, after: Path) -> None:
    # diff exits with 1 when it finds a difference.
    found = run("sh", "-c", 'diff -rq "$1" "$2"; [ $? = 1 ]', "sh", before, after)
    if found.count("\n") != 1 or CHANGED not in found:
        raise BenchError(f"diff -rq found {found}")


def _file_diff(space: Workspace) -> Measured:
    with space.directory() as directory, lamella_root(space) as root:
        _make_tree(directory / "tree", space.settings.tree_files)
        root.do("import", directory / "tree", "base")
        root.do("create", "disk", "--from", "base")
        (directory / "new").write_text("x" * 1000)
        root.do("cp", directory / "new", f"disk:{CHANGED}")
        for ref in ("base", "disk"):
            root.do("export", ref, directory / f"{ref}.raw")
        with (
            mounted_ext4(directory / "base.raw") as before,
            mounted_ext4(directory / "disk.raw") as after,
        ):
            probes: dict[str, Callable[[], float]] = {
                LAMELLA: lambda: milliseconds_of(lambda: _ask_lamella(root)),
                MOUNTS: lambda: milliseconds_of(lambda: _compare_trees(before, after)),
            }
            for warm_up in probes.values():
                warm_up()
            return interleave(space, "ms", probes)


ROWS = (
    Row(
        "file-diff",
        "Files",
        "Finding the one changed file among 100,000",
        _file_diff,
        (Bound(LAMELLA, "under", 0.1, MOUNTS),),
    ),
)
