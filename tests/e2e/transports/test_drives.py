"""The drive definitions that `attach` prints, and who may use its socket or file."""

import json
import stat
import subprocess

import pytest
from driver import MIB, kill, wait_until
from mounting import NOBODY, needs_fuse, needs_root

TRANSPORTS = ["--vhost-user", "--nbd", pytest.param("--file", marks=needs_fuse)]


def ownership(path):
    info = path.stat()
    return info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode)


@needs_fuse
def test_firecracker_gets_flush_and_a_path_inside_its_jail(lamella):
    (lamella.work / "jail" / "run").mkdir(parents=True)
    lamella("create", "1st-disk", "--size", "1M")
    lamella("snapshot", "1st-disk@a")
    common = {"is_root_device": True, "cache_type": "Writeback"}

    drives = lamella("attach", "1st-disk", "--vhost-user", "jail/run/d", "--relative-to", "jail")
    assert drives["drives"]["firecracker"] == common | {
        "drive_id": "disk_1st_disk",
        "socket": "run/d",
    }
    assert lamella("attach", "1st-disk@a", "--file", "a")["drives"]["firecracker"] == common | {
        "drive_id": "disk_1st_disk_a",
        "path_on_host": str(lamella.work / "a"),
        "is_read_only": True,
    }
    drives = lamella("attach", "1st-disk@a", "--nbd", "b")["drives"]
    assert drives["firecracker"] is None and drives["cloud_hypervisor"] is None

    lamella("create", "writable", "--size", "1M")
    drives = lamella("attach", "writable", "--file", "c")["drives"]
    assert drives["firecracker_1_17"] == drives["firecracker"] | {"discard": True}
    assert "discard" not in drives["firecracker"]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("ref", ["disk", "disk@a"])
def test_qemu_takes_its_definition(lamella, transport, ref):
    lamella("create", "disk", "--size", "1M")
    lamella("snapshot", "disk@a")
    drive = lamella("attach", ref, transport, "a,b")["drives"]["qemu"]
    options = """-nodefaults -display none -S -qmp stdio -m 16M -machine q35,memory-backend=ram
        -object memory-backend-memfd,id=ram,size=16M,share=on"""
    command = ["qemu-system-x86_64", *options.split(), *drive]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        try:
            qemu.stdin.write(b'{"execute": "qmp_capabilities"} {"execute": "query-block"}')
            qemu.stdin.flush()
            blocks = [json.loads(qemu.stdout.readline()) for _ in range(3)][-1]["return"]
            assert lamella("status")["attachments"][0]["clients"] == 1
        finally:
            qemu.kill()
    if transport != "--vhost-user":
        disk = blocks[0]["inserted"]
        assert (disk["image"]["virtual-size"], disk["ro"]) == (MIB, ref != "disk")
        assert not disk["cache"]["no-flush"]


@needs_root
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_owner_and_mode_outlast_worker_and_daemon(lamella, transport):
    path = lamella.work / "served"
    lamella("create", "disk", "--size", "1M")
    lamella("attach", "disk", transport, path, "--owner", "nobody:4321", "--mode", "660")
    for victims in ([], ["worker"], ["daemon"], ["daemon", "worker"]):
        status = lamella("status")
        pids = {"daemon": status["pid"], "worker": status["attachments"][0]["worker_pid"]}
        for victim in victims:
            kill(pids[victim])
        dead = [None, *map(pids.get, victims)]
        wait_until(lambda dead=dead: lamella("inspect", "disk")["worker_pid"] not in dead)
        assert ownership(path) == (NOBODY, 4321, 0o660)
    lamella("detach", "disk")
    assert not path.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--owner", "no-such-user"], "no user 'no-such-user'"),
        (["--owner", "0:no-such-group"], "no group 'no-such-group'"),
        (["--owner", ""], "no user ''"),
        (["--owner", "4294967295"], "no user"),
        (["--mode", "rw"], "not a mode"),
        (["--mode", "4755"], "not a mode"),
        (["--relative-to", "jail"], "is outside"),
    ],
)
def test_bad_input(lamella, words, cause):
    lamella("create", "disk", "--size", "1M")
    assert cause in lamella.refuses("attach", "disk", "--nbd", "disk.sock", *words)
    assert not (lamella.work / "disk.sock").exists()
