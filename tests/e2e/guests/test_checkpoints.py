"""Checkpoints of Linux guests that `run` started, under QEMU."""

import contextlib
import os
import select
import time
from pathlib import Path

import pytest
from driver import MIB, Lamella, allocated, is_running, kill, tool, wait_until
from guests import (
    PATIENCE,
    busybox_tree,
    check_file_system,
    detach_words,
    guest_files,
    put_qemu_first,
    qemu_version,
    run_words,
    shell,
    started,
)
from mounting import needs_fuse

pytestmark = pytest.mark.guest

# The count and the step exist only in memory, and the file stays open.
COUNTER = """exec 3>>/log; count=0; echo 1 >/run/step
    while true; do read step </run/step; count=$((count + step)); echo $count >&3
    sleep 0.1; done"""


@pytest.fixture(autouse=True)
def busybox(lamella):
    lamella("import", busybox_tree(lamella.work / "tree"), "busybox", "--size", "256M")
    lamella("create", "disk", "--from", "busybox")


@pytest.fixture
def elsewhere(work):
    driver = Lamella(work, work / "second")
    yield driver
    driver.close()


def method_without_userfaultfd():
    return "live-migration" if qemu_version() < 8 else "stopped-migration"


def counts_in(lamella, disk):
    return [int(line) for line in lamella.run("cat", f"{disk}:/log").stdout.split()]


def test_two_clones_count_on_apart_on_a_second_root(lamella, elsewhere):
    lamella("run", "disk", "-d", "--memory", "128M", "--", "sh", "-c", COUNTER)
    shell(lamella, "disk", "until [ -s /log ]; do sleep 0.1; done; date -s @1000000000")
    taken = lamella("checkpoint", "disk@warm")
    assert taken["method"] in ("background-snapshot", method_without_userfaultfd())
    assert 0 < taken["memory_changed_bytes"] < 128 * MIB <= taken["memory_bytes"]
    shell(lamella, "disk", "touch /later")
    lamella("stop", "disk")

    for root in (lamella, elsewhere):
        root("store", "set", lamella.work / "store")
    lamella("push", "disk@warm")
    elsewhere("pull", "disk@warm")
    no_kernel = os.environ | {"XDG_CACHE_HOME": str(lamella.work / "empty")}
    done = elsewhere.run("restore", "disk@warm", "a", "b", env=no_kernel)
    assert (done.returncode, done.stderr) == (0, "")
    assert not (lamella.work / "empty").exists()

    randoms = set()
    for clone, step in (("a", 1000), ("b", 1000000)):
        earliest = int(time.time())
        script = f"""date +%s; head -c 16 /dev/urandom | md5sum; test ! -e /later
            echo {step} >/run/next; mv /run/next /run/step
            until [ $(tail -n 1 /log) -gt {3 * step} ]; do sleep 0.1; done"""
        now, random, _ = shell(elsewhere, clone, script).split()
        assert earliest - 30 < int(now) <= time.time() + 1
        randoms.add(random)
    assert len(randoms) == 2

    for clone, step in (("a", 1000), ("b", 1000000)):
        elsewhere("stop", clone)
        check_file_system(elsewhere, clone)
        counts = counts_in(elsewhere, clone)
        steps = [after - before for before, after in zip([0, *counts], counts, strict=False)]
        assert steps == sorted(steps) and set(steps) == {1, step}, "one count, never restarted"


def test_a_clone_and_its_qemu_agree_on_the_write_cache(lamella):
    """A guest that takes the cache to be off does not flush."""
    lamella(*detach_words("disk"))
    shell(lamella, "disk", "echo write through 2>/dev/null >/sys/block/vda/cache_type || true")
    lamella("checkpoint", "disk@saved", "--stop")
    lamella("restore", "disk@saved", "clone")
    script = "cd /sys/block/vda; cat cache_type queue/write_cache"
    of_qemu, of_guest = shell(lamella, "clone", script).splitlines()
    assert of_qemu == of_guest


def mapped_memory(pid):
    """Returns the device of the file behind a guest's memory, and its fields in bytes."""
    lines = Path(f"/proc/{pid}/smaps").read_text().splitlines()
    at = next(at for at, line in enumerate(lines) if "/run/ram-" in line)
    fields = (line.split() for line in lines[at + 1 : at + 16])
    return lines[at].split()[3], {words[0]: int(words[1]) * 1024 for words in fields}


@needs_fuse
def test_clones_share_memory_and_fetch_only_what_they_touch(lamella, elsewhere):
    lamella("run", "disk", "--detach", "--net", "none", "--memory", "256M")
    digest = shell(lamella, "disk", "head -c 40m /dev/urandom >/run/file; md5sum /run/file")
    stored = lamella("checkpoint", "disk@warm", "--stop")["memory_changed_bytes"]
    for root in (lamella, elsewhere):
        root("store", "set", lamella.work / "store")
    lamella("push", "disk@warm")
    elsewhere("pull", "disk@warm")
    elsewhere("restore", "disk@warm", "a", "b")
    clones = elsewhere("status")["guests"]
    assert allocated(elsewhere.root / "layers") < stored - 20 * MIB
    assert shell(elsewhere, "a", "md5sum /run/file") == digest
    assert shell(elsewhere, "b", "md5sum /run/file") == digest
    (one, sizes), (other, _) = (mapped_memory(clone["vmm_pid"]) for clone in clones)
    assert one == other and sizes["Shared_Clean:"] > 40 * MIB and sizes["Anonymous:"] < 16 * MIB
    elsewhere("stop", "a", "b")
    wait_until(lambda: elsewhere("status")["attachments"] == [])


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give up the right to mount")
def test_a_checkpoint_moves_between_hosts_with_and_without_fuse(lamella):
    def served():
        return sorted(one["transport"] for one in lamella("status")["attachments"])

    lamella(*detach_words("disk"))
    shell(lamella, "disk", "echo one >/run/ram; echo one >/file")
    lamella("checkpoint", "disk@with", "--stop")
    lamella("shutdown")
    tool("setpriv", "--bounding-set", "-sys_admin", *lamella.command("ls"))
    lamella("restore", "disk@with", "plain")
    assert served() == ["nbd"]
    shell(lamella, "plain", "echo two >>/run/ram; echo two >>/file")
    lamella("checkpoint", "plain@without", "--stop")
    lamella("shutdown")
    lamella("restore", "plain@without", "last")
    script = "echo 3 >/proc/sys/vm/drop_caches; cat /run/ram /file"
    assert shell(lamella, "last", script).split() == ["one", "two"] * 2


# Each round rewrites a file in memory and one on the disk, and then compares both with the source.
CHURN = """head -c 3m /dev/urandom >/run/a; head -c 3m /dev/urandom >/run/b
    while true; do for source in a b; do
        dd if=/run/$source of=/run/copy bs=64k conv=notrunc 2>/dev/null
        dd if=/run/$source of=/copy bs=64k conv=notrunc oflag=direct 2>/dev/null
        cmp /run/$source /run/copy && cmp /run/$source /copy || touch /run/wrong
        echo >>/run/rounds
    done; done"""
TWO_MORE_ROUNDS = """: >/run/rounds; until [ $(wc -l </run/rounds) -ge 2 ]; do sleep 0.1; done
    test ! -e /run/wrong"""


@needs_fuse
def test_a_busy_clone_is_saved_while_it_runs(lamella):
    lamella(*detach_words("disk", "--cpus", 2, "--", "sh", "-c", CHURN))
    shell(lamella, "disk", TWO_MORE_ROUNDS)
    lamella("checkpoint", "disk@0")
    for number in range(3):
        lamella("restore", f"disk@{number}", "disk", "--replace", "--discard")
        shell(lamella, "disk", TWO_MORE_ROUNDS)
        assert lamella("checkpoint", f"disk@{number + 1}")["method"] == method_without_userfaultfd()
    lamella("stop", "disk")
    check_file_system(lamella, "disk")


def test_only_what_changed_is_stored(lamella):
    def fill(disk, name):
        script = f"dd if=/dev/urandom of=/run/{name} bs=1M count=20 2>/dev/null; md5sum /run/*.bin"
        return shell(lamella, disk, script)

    def growth_by(name):
        before = allocated(lamella.root / "layers")
        taken = lamella("checkpoint", name)
        return taken["memory_changed_bytes"], allocated(lamella.root / "layers") - before

    lamella("run", "disk", "--detach", "--net", "none", "--memory", "512M")
    assert max(growth_by("disk@first")) < 200 * MIB, "zero pages cost nothing"
    fill("disk", "one.bin")
    assert all(20 * MIB <= size < 28 * MIB for size in growth_by("disk@second"))
    lamella("rm", "disk@first")

    lamella("restore", "disk@second", "clone")
    sums = fill("clone", "two.bin")
    assert all(20 * MIB <= size < 28 * MIB for size in growth_by("clone@third"))

    # With the earlier memory gone, all of it is stored again.
    lamella("stop", "disk", "--force")
    lamella("rm", "disk@second", "clone@third")
    assert lamella("checkpoint", "clone@whole", "--stop")["memory_changed_bytes"] > 60 * MIB
    assert (lamella("status")["guests"], guest_files(lamella)) == ([], [])
    lamella("restore", "clone@whole", "clone", "--replace", "--discard")
    assert shell(lamella, "clone", "md5sum /run/*.bin") == sums


def test_an_undo_a_cold_boot_and_refusals(lamella):
    original = lamella(*detach_words("disk", "--cpus", 2, "--env", "KEPT=yes"))
    script = """echo old >/file; echo old >/run/ram; sync; echo up; read a
        while true; do echo $a; date +%s%N >/run/alive; done"""
    with started(lamella.command("exec", "disk", "--", "sh", "-c", script)) as client:
        assert client.line() == "up"
        client.stdin.write(b"on\n")
        client.stdin.flush()
        assert client.line() == "on"
        lamella("checkpoint", "disk@good")
        assert {client.line() for _ in range(100)} == {"on"}
    assert "is taken" in lamella.refuses("checkpoint", "disk@good")
    assert "leave out" in lamella.refuses("checkpoint", "disk@x", "--qmp", "absent")
    shell(lamella, "disk", "echo new >/file; echo new >/run/ram")

    assert [one["name"] for one in lamella("ls") if one["checkpoint"]] == ["disk@good"]
    assert "checkpoint" in lamella.run("ls").stdout
    assert lamella("inspect", "disk@good")["memory"]["vmm"] == "qemu"
    assert "disk alone" in lamella.run("fork", "disk@good", "plain").stdout
    cold = lamella.run(*run_words("disk@good", "cat /file; ls /run", "--memory", "128M"))
    assert cold.stdout == "old\nlock\n"

    names = lamella.names()
    kvm = "KVM" in lamella("inspect", "disk@good")["memory"]["cpu"]
    undo = ["restore", "disk@good", "new", "disk", "--replace"]
    for words, env, cause in (
        (undo, put_qemu_first(lamella, "echo version 99.1.0"), "this host has qemu 99.1.0"),
        (undo, os.environ | {"LAMELLA_ACCEL": "tcg" if kvm else "kvm"}, "KVM on"),
        (undo, os.environ | {"PATH": "/nowhere"}, "not on PATH"),
        ([*undo, "--vmm", "firecracker"], None, "not by firecracker"),
    ):
        message = lamella.refuses(*words, env=env)
        assert cause in message and "lamella run disk@good" in message
    unloadable = put_qemu_first(lamella, 'exec $QEMU "$@" -smp 1')
    assert "did not load" in lamella.refuses("restore", "disk@good", "x", "y", env=unloadable)
    assert "--replace" in lamella.refuses("restore", "disk@good", "new", "disk")
    assert "not a checkpoint" in lamella.refuses("restore", "busybox", "new")
    assert "no guest runs" in lamella.refuses("checkpoint", "plain@x")
    assert lamella.names() == names and is_running(original["vmm_pid"])

    restored = lamella("restore", "disk@good", "disk", "--replace")
    assert not is_running(original["vmm_pid"])
    assert lamella.run("cat", restored["saved"] + ":/file").stdout == "new\n"
    assert shell(lamella, "disk", "echo $(cat /file /run/ram) $KEPT $(nproc)") == "old old yes 2"
    # A command whose client stayed behind runs on.
    seen = set()
    wait_until(lambda: seen.add(shell(lamella, "disk", "cat /run/alive")) or len(seen) > 2, 120)
    lamella("stop", "disk")
    assert lamella("rollback", "disk@good")["memory_left_out"]


def test_an_undo_keeps_what_a_throwaway_fork_held_even_if_it_fails(lamella):
    done = lamella.run(*detach_words("busybox"), env=os.environ | {"AWS_SECRET_ACCESS_KEY": "x"})
    name = done.stdout.strip()
    vmm = lamella("inspect", name)["guest"]["vmm_pid"]
    assert b"AWS_" not in Path(f"/proc/{vmm}/environ").read_bytes()
    lamella("checkpoint", f"{name}@warm")
    shell(lamella, name, "echo new >/file")
    unloadable = put_qemu_first(lamella, 'exec $QEMU "$@" -m 64M')
    message = lamella.refuses("restore", f"{name}@warm", name, "--replace", env=unloadable)
    assert lamella.run("cat", message.split("and was ")[1].strip() + ":/file").stdout == "new\n"


def test_a_daemon_that_is_killed_during_an_undo_loses_no_data(lamella):
    name = lamella(*detach_words("busybox"))["name"]
    lamella("checkpoint", f"{name}@warm")
    shell(lamella, name, "echo precious >/file")
    guest, daemon = lamella("inspect", name), lamella("status")["pid"]
    shim = os.pidfd_open(guest["guest"]["pid"])
    with started(lamella.command("restore", f"{name}@warm", name, "--replace")) as restore:
        assert select.select([shim], [], [], PATIENCE)[0], "the guest is ended"
        kill(daemon)
        restore.wait()
    os.close(shim)
    wait_until(lambda: lamella("status")["guests"] == [] or restore.returncode == 0, PATIENCE)
    assert "precious\n" in [lamella.run("cat", f"{one}:/file").stdout for one in lamella.names()]


def test_clones_belong_to_the_command_until_they_run_and_then_to_nobody(lamella):
    lamella(*detach_words("disk"))
    lamella("checkpoint", "disk@warm", "--stop")
    names = lamella.names()

    # QEMU starts in its guest's directory.
    waits = '[ "$1" = --version ] || until [ -e go ]; do sleep 0.05; done; exec $QEMU "$@"'
    command = lamella.command("restore", "disk@warm", "a", "b")
    with started(command, env=put_qemu_first(lamella, waits)) as restore:
        wait_until(lambda: len(lamella("status")["guests"]) == 2, PATIENCE)
        guests = lamella("status")["guests"]
        restore.kill()
    for guest in guests:
        with contextlib.suppress(FileNotFoundError):
            Path(guest["directory"], "go").touch()
    wait_until(lambda: (lamella.names(), guest_files(lamella)) == (names, []), PATIENCE)
    assert not any(is_running(guest["pid"]) for guest in guests)

    # A clone inherits from the command, although the daemon starts it. Only no descriptor stays.
    reader, writer = os.pipe()
    tool("env", "ONLY_THE_COMMAND=1", "nice", "-n", "3", *command, pass_fds=[writer])
    os.close(writer)
    assert select.select([reader], [], [], 0)[0] and os.read(reader, 1) == b""
    os.close(reader)
    lamella("shutdown")
    for guest in lamella("status")["guests"]:
        assert b"ONLY_THE_COMMAND=" in Path(f"/proc/{guest['pid']}/environ").read_bytes()
        assert os.getpriority(os.PRIO_PROCESS, guest["vmm_pid"]) == min(os.nice(0) + 3, 19)
        assert os.readlink(f"/proc/{guest['pid']}/cwd") == "/"
    assert [shell(lamella, name, "echo up") for name in "ab"] == ["up", "up"]
