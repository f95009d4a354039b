"""Checkpoints of a QEMU that the user started. It runs only its firmware, so these are quick."""

import json
import mmap
import os
import random
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from driver import MIB, connected, kill, processes, wait_until
from qmp import qemu_on

PATTERN = random.Random(1).randbytes(4 * MIB)
PATTERN_AT = 8 * MIB


@pytest.fixture
def qemu(lamella):
    lamella("create", "disk", "--size", "64M")
    lamella.write("disk", b"on the disk", MIB)
    (lamella.work / "pattern").write_bytes(PATTERN)
    loader = f"loader,file={lamella.work / 'pattern'},addr={PATTERN_AT},force-raw=on"
    with qemu_on(lamella.work / "vm", lamella.attach_nbd("disk"), "-device", loader) as monitor:
        yield monitor


@contextmanager
def relay(qemu, path, command, interfere):
    """Passes QMP on. Once QEMU has answered `command`, `interfere` gets the answer to change."""

    def forward(client, server, is_due):
        with suppress(OSError):
            while (message := socket.recv_fds(client, 65536, 1))[0]:
                if json.loads(message[0])["execute"] == command and not happened.is_set():
                    is_due.set()
                socket.send_fds(server, [message[0]], message[1])
                for descriptor in message[1]:
                    os.close(descriptor)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def serve(client):
        is_due = threading.Event()
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(str(qemu.socket))
            threading.Thread(target=forward, args=(client, server, is_due), daemon=True).start()
            with server.makefile("rb") as lines:
                for line in lines:
                    if is_due.is_set() and b'"return"' in line and not happened.is_set():
                        happened.set()
                        client.sendall(interfere(line))
                    else:
                        client.sendall(line)

    def accept():
        with suppress(OSError):
            while True:
                serve(listener.accept()[0])

    happened = threading.Event()
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)
    path.unlink()
    assert happened.is_set()


def resume_and_read_pattern(clone, path):
    wait_until(lambda: clone.state() != "inmigrate", 120)
    clone("cont")
    clone("pmemsave", val=PATTERN_AT, size=len(PATTERN), filename=str(path))
    return path.read_bytes()


def test_it_is_saved_and_resumed_in_another_qemu(lamella, qemu):
    settings = qemu("query-migrate-parameters"), qemu("query-migrate-capabilities")
    assert lamella("checkpoint", "disk@one", "--qmp", qemu.socket)["memory_changed_bytes"] > 4 * MIB
    assert qemu.state() == "running"
    assert (qemu("query-migrate-parameters"), qemu("query-migrate-capabilities")) == settings

    qemu("stop")
    taken = lamella("checkpoint", "disk@two", "--qmp", qemu.socket)
    assert taken["memory_changed_bytes"] < 2 * MIB
    assert qemu.state() != "running", "a guest that its owner paused stays paused"
    lamella("checkpoint", "disk@again", "--qmp", qemu.socket)
    assert qemu.state() != "running"
    qemu("cont")
    lamella("checkpoint", "disk@three", "--qmp", qemu.socket, "--stop")
    assert qemu.process.wait(60) == 0

    lamella("fork", "disk@three", "plain")
    lamella("tag", "plain", "image")
    assert not lamella("inspect", "image")["checkpoint"]

    assert "--prepare" in lamella.refuses("restore", "disk@three", "new")
    served = lamella("restore", "disk@three", "new", "--prepare", "served")
    incoming = ["-incoming", f"exec:cat {served['incoming']}"]
    with qemu_on(lamella.work / "clone", served["nbd"], *incoming) as clone:
        assert resume_and_read_pattern(clone, lamella.work / "found") == PATTERN
        assert (
            lamella("checkpoint", "new@next", "--qmp", clone.socket)["memory_changed_bytes"]
            < 2 * MIB
        )
    assert lamella.read("new@next", 11, MIB) == b"on the disk"


def test_prepared_clones_share_one_stream_unless_they_have_an_owner(lamella, qemu):
    lamella("checkpoint", "disk@one", "--qmp", qemu.socket)
    a, b, owned = (
        Path(lamella("restore", "disk@one", name, "--prepare", name, *flags)["incoming"])
        for name, *flags in (["a"], ["b"], ["owned", "--mode", "660"])
    )
    assert a.samefile(b) and not a.samefile(owned) and a.read_bytes() == owned.read_bytes()
    a.unlink()
    lamella("detach", "a")
    assert b.stat().st_nlink == 2
    lamella("rm", "b", "--force")
    assert b.stat().st_nlink == 1, "the root's copy goes with the last clone"


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="it takes FUSE")
def test_a_prepared_clone_maps_memory_that_it_cannot_change(lamella, qemu):
    lamella("checkpoint", "disk@one", "--qmp", qemu.socket)
    assert "--prepare" in lamella.refuses("restore", "disk@one", "a", "--share-memory")
    served = lamella("restore", "disk@one", "a", "--prepare", "a", "--share-memory")
    assert (served["memory_id"], served["memory_bytes"]) == ("pc.ram", 32 * MIB)
    assert os.path.getsize(served["incoming"]) < MIB

    with open(served["memory"], "r+b", buffering=0) as memory:
        with mmap.mmap(memory.fileno(), 32 * MIB, mmap.MAP_PRIVATE) as view:
            assert view[PATTERN_AT] == PATTERN[0]
            with pytest.raises(OSError, match="Read-only"):
                os.pwrite(memory.fileno(), bytes(4096), PATTERN_AT)
            assert view[PATTERN_AT : PATTERN_AT + 4096] == PATTERN[:4096]
        with pytest.raises(OSError, match="No such device"):
            mmap.mmap(memory.fileno(), 32 * MIB, mmap.MAP_SHARED)

    backend = f"memory-backend-file,id=pc.ram,size=32M,mem-path={served['memory']},share=off"
    words = ["-object", backend, "-machine", "memory-backend=pc.ram"]
    words += ["-incoming", f"exec:cat {served['incoming']}"]
    with qemu_on(lamella.work / "clone", served["nbd"], *words) as clone:
        assert resume_and_read_pattern(clone, lamella.work / "found") == PATTERN
        taken = lamella("checkpoint", "a@next", "--qmp", clone.socket)
        assert taken["memory_changed_bytes"] < 2 * MIB
    lamella("rm", "a", "--force")
    assert [one["name"] for one in lamella("status")["attachments"]] == ["disk"]
    assert list((lamella.work / "a").iterdir()) == []


@pytest.mark.parametrize("mishap", ["daemon killed", "command killed", "nonsense"])
def test_a_failure_resumes_the_guest_and_leaves_no_name(lamella, qemu, mishap):
    path = lamella.work / "relay"
    for command in ("getfd", "stop", "migrate", "cont"):
        daemon = lamella("status")["pid"]
        victims = []

        def interfere(line, daemon=daemon, victims=victims):
            if mishap == "nonsense":
                return b"[" * 1000 + b"\n"
            kill(daemon if mishap == "daemon killed" else wait_until(lambda: victims)[0])
            return line

        with relay(qemu, path, command, interfere):
            words = lamella.command("checkpoint", "disk@never", "--qmp", path)
            with subprocess.Popen(words, stderr=subprocess.PIPE) as client:
                victims.append(client.pid)
                assert client.wait(120) != 0
            lamella("snapshot", f"disk@after-{command}")  # It waits for the checkpoint to end.
            wait_until(lambda: qemu.state() == "running" and not qemu.protects_memory(), 120)
            wait_until(lambda: not resumers_of(path), 120)
        assert "disk@never" not in lamella.names()
    lamella("checkpoint", "disk@at-last", "--qmp", qemu.socket)
    assert lamella.read("disk@at-last", 11, MIB) == b"on the disk"


def test_a_dead_worker_is_replaced_within_a_checkpoint(lamella, qemu):
    worker = lamella("inspect", "disk")["worker_pid"]
    replaced = []

    def interfere(line):
        kill(worker)
        replaced.append(wait_until(lambda: lamella("inspect", "disk")["worker_pid"]))
        return line

    with relay(qemu, lamella.work / "relay", "getfd", interfere):
        lamella.refuses("checkpoint", "disk@never", "--qmp", "relay")
    assert replaced and qemu.state() == "running" and lamella.names() == ["disk"]


def resumers_of(path):
    return processes("--full", f"lamella-resume qemu {path}$")


def test_refusals(lamella, qemu):
    assert "--qmp" in lamella.refuses("checkpoint", "disk@x")
    assert "no QEMU listens" in lamella.refuses("checkpoint", "disk@x", "--qmp", "absent")
    assert "not both" in lamella.refuses("checkpoint", "disk@x", "--qmp", "a", "--api-sock", "b")
    qemu("migrate-set-capabilities", capabilities=[{"capability": "xbzrle", "state": True}])
    assert "xbzrle" in lamella.refuses("checkpoint", "disk@x", "--qmp", qemu.socket)

    qemu("migrate-set-capabilities", capabilities=[{"capability": "xbzrle", "state": False}])
    qemu("migrate", uri="exec:cat >/dev/null")
    wait_until(lambda: qemu.state() == "postmigrate", 120)
    assert "migrated this guest away" in lamella.refuses(
        "checkpoint", "disk@x", "--qmp", qemu.socket
    )
    assert qemu.state() == "postmigrate"
    qemu("cont")

    lamella("create", "other", "--size", "1M")
    lamella.attach_nbd("other")
    assert "no VMM has" in lamella.refuses("checkpoint", "other@x", "--qmp", qemu.socket)
    with connected(lamella.work / "other.sock"):
        assert "does not use" in lamella.refuses("checkpoint", "other@x", "--qmp", qemu.socket)
    lamella("detach", "other")
    lamella("attach", "other", "--vhost-user", "vhost.sock")
    assert "--nbd" in lamella.refuses("checkpoint", "other@x", "--qmp", qemu.socket)
    assert "--file" in lamella.refuses("checkpoint", "other@x", "--api-sock", "api.sock")
    assert (lamella.names(), qemu.state()) == (["disk", "other"], "running")
