"""Related images and forks, made of real files: what the store rows publish."""

import os
import random
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..settings import BLOCK, MIB
from ..system import BenchError, UnavailableError, need, run
from ..workspace import Workspace
from .containers import debian_tree
from .lamella import Root, lamella_root

# What each image adds to a minimal Debian. `make bench` has installed all of these on the host.
IMAGES = {
    "debian": (),
    "python": ("python3.11-minimal", "libpython3.11-stdlib", "libssl-dev", "libsqlite3-dev"),
    "compiler": ("g++-12", "libstdc++-12-dev", "libgcc-12-dev", "libssl-dev"),
}
FORKS = {"job1": "debian", "job2": "python", "job3": "compiler"}
COPIED_INTO_EVERY_FORK = ("cmake", "cmake-data")
EDITED_SHARE = 0.02
OWN_BYTES = 8 * MIB

# Where each file comes from, by its path in the image.
Files = dict[Path, Path]


@dataclass(frozen=True)
class Member:
    ref: str
    raw: Path
    data_bytes: int


@dataclass(frozen=True)
class Family:
    # Holds every member, has no store yet, and no daemon.
    root: Path
    images: list[Member]
    forks: list[Member]

    @property
    def members(self) -> list[Member]:
        return self.images + self.forks


def _chosen(paths: Iterable[Path], top: Path, share: float) -> Files:
    """A file is kept or not by its path alone, so the members of a small family are related too."""
    regular = (path for path in paths if path.is_file() and not path.is_symlink())
    files = {path.relative_to(top): path for path in regular if os.access(path, os.R_OK)}
    return {
        name: files[name] for name in sorted(files) if random.Random(str(name)).random() < share
    }


def _package_files(packages: Iterable[str], share: float) -> Files:
    query = need("dpkg-query", "Debian 12, whose packages fill the images")
    try:
        listed = "".join(run(query, "--listfiles", package) for package in packages)
    except BenchError as error:
        raise UnavailableError(f"needs Debian 12's {', '.join(packages)}") from error
    paths = (Path(line) for line in listed.splitlines() if line.startswith("/usr/"))
    return _chosen(paths, Path("/"), share)


def _write_tree(top: Path, files: Files) -> None:
    for name, source in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, top / name)


def _room_for(tree: Path) -> int:
    """Little more than it takes, since the peers must read a raw image's holes."""
    blocks = sum(path.stat().st_size // BLOCK + 1 for path in tree.rglob("*"))
    return (int(blocks * BLOCK * 1.1) // MIB + 16) * MIB


def _write_changes(top: Path, base: Files, name: str, share: float) -> None:
    """Edits that shift a file's bytes, a log, and data that does not compress."""
    source = random.Random(name)
    edited = {path: base[path] for path in base if source.random() < EDITED_SHARE}
    _write_tree(top, edited)
    for path in edited:
        data = (top / path).read_bytes()
        at = source.randrange(len(data) + 1)
        (top / path).write_bytes(data[:at] + f"changed by {name}\n".encode() + data[at:])
    half, paths = int(OWN_BYTES * share) // 2, list(base)
    (top / "results.bin").write_bytes(source.randbytes(half))
    with (top / "job.log").open("w") as log:
        while log.tell() < half:
            log.write(f"{name} read /{source.choice(paths)} in {source.random():.4f} s\n")


def _export(root: Root, ref: str, directory: Path) -> Member:
    raw = directory / f"{ref.partition('@')[0]}.raw"
    return Member(ref, raw, int(root.ask("export", ref, str(raw))["data_bytes"]))


@contextmanager
def image_family(space: Workspace) -> Iterator[Family]:
    share, debian = space.settings.family_share, debian_tree(space)
    base = _chosen(debian.rglob("*"), debian, share)
    files = {name: base | _package_files(packages, share) for name, packages in IMAGES.items()}
    common = _package_files(COPIED_INTO_EVERY_FORK, share)
    with space.directory() as raws, lamella_root(space) as root:
        images, forks = {}, []
        for name in IMAGES:
            with space.directory() as tree:
                _write_tree(tree, files[name])
                root.do("import", tree, name, "--size", str(_room_for(tree)))
            images[name] = _export(root, name, raws)
        for name, image in FORKS.items():
            with space.directory() as tree:
                _write_tree(tree / "opt", common)
                _write_changes(tree, files[image], name, share)
                size = images[image].raw.stat().st_size + _room_for(tree)
                root.do("create", name, "--from", image, "--size", str(size), "--local")
                root.do("cp", f"{tree}/.", f"{name}:/")
            forks.append(_export(root, root.snapshot(f"{name}@done").name, raws))
        root.do("shutdown")
        yield Family(root.path, list(images.values()), forks)
