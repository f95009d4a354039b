"""Container images to import, and the usual way of making an ext4 from one."""

import gzip
import hashlib
import io
import json
import os
import random
import tarfile
from collections.abc import Iterable
from pathlib import Path

from ..system import UnavailableError, need, run
from ..workspace import Workspace

OCI = "application/vnd.oci.image."
SCRIPTS = Path(__file__).resolve().parents[3] / "scripts"
FILES_PER_DIRECTORY = 100


def _digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def write_layout(path: Path, layers: Iterable[bytes]) -> Path:
    """An OCI layout with one image, tagged "latest", of these tars under gzip."""

    def blob(kind: str, data: bytes) -> dict[str, object]:
        (path / "blobs" / _digest(data).replace(":", "/")).write_bytes(data)
        return {"mediaType": OCI + kind, "digest": _digest(data), "size": len(data)}

    (path / "blobs/sha256").mkdir(parents=True)
    stored, diff_ids = [], []
    for tar in layers:
        stored.append(blob("layer.v1.tar+gzip", gzip.compress(tar, 6)))
        diff_ids.append(_digest(tar))
    rootfs = {"type": "layers", "diff_ids": diff_ids}
    architecture = "arm64" if os.uname().machine == "aarch64" else "amd64"
    described = {"os": "linux", "architecture": architecture, "rootfs": rootfs}
    config = blob("config.v1+json", json.dumps(described).encode())
    manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": stored})
    tagged = blob("manifest.v1+json", manifest.encode())
    tagged["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [tagged]}))
    (path / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
    return path


def static_busybox() -> Path:
    busybox = need("busybox", "busybox-static")
    if b"/ld-linux" in busybox.read_bytes()[:4096]:
        raise UnavailableError("needs busybox-static")
    return busybox


def debian_tree(space: Workspace) -> Path:
    tree = space.build / "debian-tree"
    if not tree.is_dir():
        need("mmdebstrap", "mmdebstrap")
        run(SCRIPTS / "debian-tree.sh", tree)
    return tree


def debian_layer(space: Workspace) -> bytes:
    tree = debian_tree(space)
    with space.directory() as directory:
        run("tar", "--create", "--file", directory / "tar", "--directory", tree, ".")
        return (directory / "tar").read_bytes()


def small_files_layer(count: int) -> bytes:
    """Files of 1 KiB that compress to half."""
    source = random.Random(count)
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for number in range(count):
            info = tarfile.TarInfo(f"srv/package-{number // FILES_PER_DIRECTORY}/file-{number}")
            info.size = 1024
            archive.addfile(info, io.BytesIO(source.randbytes(512).hex().encode()))
    return out.getvalue()


def unpack_and_format(layout: Path, directory: Path, *, raw: bool) -> None:
    """Unless `raw`, umoci also records every file's digest. mke2fs syncs what it writes."""
    unpack = ("raw", "unpack") if raw else ("unpack",)
    rootless = () if os.geteuid() == 0 else ("--rootless",)
    bundle = directory / "bundle"
    run(need("umoci", "umoci"), *unpack, *rootless, "--image", f"{layout}:latest", bundle)
    tree = bundle if raw else bundle / "rootfs"
    run(need("mke2fs", "e2fsprogs"), "-q", "-t", "ext4", "-d", tree, directory / "image", "2G")
