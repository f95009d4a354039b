"""Guests on QEMU 10. On Debian 12 it comes from scripts/install-qemu-10.sh."""

import os

import pytest
from driver import MIB, REPO
from guests import busybox_tree, detach_words, qemu_version, run_words, shell
from qmp import qemu_on


@pytest.fixture(autouse=True)
def qemu_10(monkeypatch):
    monkeypatch.setenv("PATH", f"{REPO}/build/qemu-10/bin:{os.environ['PATH']}")
    if qemu_version() < 10:
        with open("/etc/os-release") as release:
            assert "bookworm" not in release.read(), "run scripts/install-qemu-10.sh"
        pytest.skip("this system has no QEMU 10")


@pytest.mark.guest
def test_a_guest_boots_and_is_saved_and_restored(lamella):
    lamella("import", busybox_tree(lamella.work / "tree"), "busybox", "--size", "64M")
    lamella("create", "disk", "--from", "busybox")
    done = lamella.run(*run_words("disk", "echo disk >/kept", "--memory", "128M"), timeout=300)
    assert done.returncode == 0, done.stderr

    lamella(*detach_words("disk"))
    shell(lamella, "disk", "echo memory >/run/kept")
    lamella("checkpoint", "disk@warm")
    shell(lamella, "disk", "echo later >/run/kept; echo later >/kept; sync")
    lamella("restore", "disk@warm", "clone")
    assert shell(lamella, "clone", "cat /kept /run/kept") == "disk\nmemory"


@pytest.mark.skipif(os.getuid() != 0, reason="QEMU needs root for userfaultfd")
def test_a_background_snapshot_does_not_wait_for_the_copy(lamella):
    lamella("create", "disk", "--size", "1M")
    pattern, log, monitor = (lamella.work / name for name in ("pattern", "log", "logged"))
    pattern.write_bytes(b"x" * (8 * MIB))
    words = ["-device", f"loader,file={pattern},addr={8 * MIB},force-raw=on", "-qmp", "chardev:log"]
    words += ["-chardev", f"socket,id=log,path={monitor},server=on,wait=off,logfile={log}"]
    with qemu_on(lamella.work / "vm", lamella.attach_nbd("disk"), *words) as qemu:
        assert lamella("checkpoint", "disk@a", "--qmp", monitor)["method"] == "background-snapshot"
        assert qemu.state() == "running"
        said = log.read_text().partition('"STOP"')[2]
        assert said.index('"RESUME"') < said.index('"completed"')

        qemu("stop")
        for name in ("disk@b", "disk@c"):
            lamella("checkpoint", name, "--qmp", monitor)
        assert qemu.state() != "running"
