"""Each version of Firecracker gives right checkpoints, even one that writes wrong diffs."""

import os
import sys
from pathlib import Path

import pytest
from driver import MIB
from guests import started

STAND_IN = Path(__file__).with_name("flawed_firecracker.py")
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="it takes FUSE"),
]


@pytest.fixture(autouse=True)
def as_if_with_kvm(monkeypatch):
    """The stand-in needs none, but a restore would be refused on a host without it."""
    monkeypatch.setenv("LAMELLA_ACCEL", "kvm")


@pytest.mark.parametrize(
    ("version", "kind", "memory", "hotplug", "later_method"),
    [
        ("1.14.0", "flawed", 3074, 0, "full"),
        ("1.14.1", "flawed", 128, 128, "full"),
        ("1.15.0-dev", "flawed", 128, 128, "full"),
        ("1.14.1", "flawed", 128, 0, "diff"),
        ("1.14.2", "right", 128, 128, "diff"),
        ("1.17.0", "right", 128, 128, "diff"),
        ("1.12.1", "right", 128, 0, "diff"),
    ],
)
def test_every_page_is_stored_in_its_place(lamella, version, kind, memory, hotplug, later_method):
    lamella("create", "disk", "--size", "1M")
    lamella("attach", "disk", "--file", "disk")
    last = memory + hotplug - 1
    words = [sys.executable, STAND_IN, version, kind, str(memory), str(hotplug)]
    with started(words, cwd=lamella.work) as guest:
        for value in (1, 2):
            for mebibyte in (value, last):
                os.write(guest.stdin.fileno(), f"{mebibyte} {value}\n".encode())
                assert guest.line() == "done"
            taken = lamella("checkpoint", f"disk@{value}", "--api-sock", "api.sock")

    for value, expected in ((1, b"\1\0\1"), (2, b"\1\2\2")):
        served = lamella("restore", f"disk@{value}", f"clone{value}", "--prepare", f"clone{value}")
        assert served["load"]["enable_diff_snapshots" if version < "1.13" else "track_dirty_pages"]
        with (lamella.work / f"clone{value}" / "memory").open("rb") as file:
            assert b"".join(os.pread(file.fileno(), 1, at * MIB) for at in (1, 2, last)) == expected
    assert taken["method"] == later_method
