"""The engines differ in how they read, and in nothing that a client can see."""

import json
import os
from pathlib import Path

import pytest
from driver import KIB, MIB, connected, forbidding, tool, wait_until

IO_URING_SETUP = 425


def descriptors_of(lamella, disk):
    directory = Path(f"/proc/{lamella('inspect', disk)['worker_pid']}/fd")
    return {one: os.readlink(one) for one in directory.iterdir()}


def ring_of(lamella, disk):
    """What the kernel says of the worker's ring, if it has one."""
    for path, target in descriptors_of(lamella, disk).items():
        if "io_uring" in target:
            return (path.parents[1] / "fdinfo" / path.name).read_text()
    return None


def forget_cached(lamella):
    for path in (lamella.root / "layers").glob("*.data"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("engine", ["auto", "mmap", "uring"])
@pytest.mark.parametrize("cache", ["off", "on"])
def test_fio_verifies_cold_reads_through_snapshots(lamella, work, engine, cache):
    lamella.root.mkdir()
    (lamella.root / "lamella.conf").write_text(f"read_cache = {cache}\n")
    lamella("create", "d", "--size", "16M")
    lamella("attach", "d", "--nbd", "sock", "--engine", engine)

    def fio(*options):
        uri = f"--uri=nbd+unix:///?socket={work / 'sock'}"
        common = ["--name=job", "--ioengine=nbd", uri, "--verify=crc32c", "--output=fio.json"]
        tool("fio", *common, "--output-format=json", *options, cwd=work)
        return json.loads((work / "fio.json").read_text())["jobs"][0]

    for length in ("16m", "3m"):
        fio("--rw=randwrite", f"--io_size={length}", "--do_verify=0", "--iodepth=16")
        lamella("snapshot", "d")
    for pattern in (
        ["--rw=read"],
        ["--rw=read", "--iodepth=32"],
        ["--rw=randread", "--iodepth=64"],
    ):
        forget_cached(lamella)
        assert fio(*pattern)["read"]["io_bytes"] == 16 * MIB

    ring = ring_of(lamella, "d")
    if engine == "mmap":
        assert ring is None
    else:
        assert ".data" in ring
        assert ("UserBufs:\t1" in ring) == (cache == "on")


def test_the_ring_keeps_no_removed_layer(lamella):
    lamella("create", "d", "--size", "16M")
    lamella("attach", "d", "--nbd", "sock", "--engine", "uring")
    with connected(lamella.work / "sock") as handle:
        for version in "12":
            handle.pwrite(version.encode() * MIB, 0)
            lamella("snapshot", f"d@{version}")
            assert handle.pread(4 * KIB, 0) == version.encode() * (4 * KIB)
        assert ring_of(lamella, "d").count(".data") == 2
        lamella("rm", "d@1")
        lamella("gc")
        wait_until(lambda: ".data" not in ring_of(lamella, "d"))
        assert handle.pread(MIB, 0) == b"2" * MIB


def test_where_io_uring_is_forbidden_the_default_does_without(lamella):
    assert lamella.run("status", preexec_fn=forbidding(IO_URING_SETUP)).returncode == 0
    lamella("create", "d", "--size", "16M")
    assert "io_uring" in lamella.refuses("attach", "d", "--nbd", "sock", "--engine", "uring")
    assert "auto, mmap or uring" in lamella.refuses("attach", "d", "--nbd", "sock", "--engine", "x")
    lamella("attach", "d", "--nbd", "sock", "--engine", "auto")
    with connected(lamella.work / "sock") as handle:
        handle.pwrite(b"d" * MIB, 0)
        handle.flush()
        forget_cached(lamella)
        assert handle.pread(MIB, 0) == b"d" * MIB
    assert ring_of(lamella, "d") is None
