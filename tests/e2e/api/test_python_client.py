"""The Python client against a real daemon."""

import asyncio
import os
import pickle
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pytest
from clients import SMALL_GUEST
from driver import BUILD, MIB, Lamella, is_running, kill, wait_until
from fleet import noise
from guests import PATIENCE, guest_files

import lamella as package


def names(client, **filters):
    return [entry.name for entry in client.ls(**filters)]


def test_disks_snapshots_and_listings(client, lamella):
    disk = client.create("sb1", size="1.5 MB", labels={"team": "a&b=é"})
    assert (disk.name, disk.size_bytes) == ("sb1", 3 * MIB // 2)
    assert client.resize(disk, "1536Ki").size_bytes == disk.size_bytes
    lamella.write("sb1", b"one")
    first = client.snapshot("sb1@first", labels={"step": "1"})
    assert first.changed_bytes == 4096
    forks = client.fork_many(first, [f"f{number}" for number in range(5)], labels={"team": "x"})
    assert names(client, kind="disk", page_size=2) == [fork.name for fork in forks] + ["sb1"]
    assert names(client, labels={"team": "a&b=é"}) == ["sb1"]
    assert names(client, labels={"step": None}) == names(client, prefix="sb1@") == ["sb1@first"]
    assert client.label(disk, {"team": None, "new": ""}) == {"new": ""}

    lamella.write("sb1", b"two", 8192)
    assert [one.offset for one in client.diff_blocks(first, disk).extents] == [8192]
    assert client.rollback(first, dry_run=True).dry_run and lamella.read("sb1", 3, 8192) == b"two"
    assert lamella.read(client.rollback(first).saved, 3, 8192) == b"two"
    assert lamella.read("sb1", 3, 8192) == bytes(3)

    client.tag(first, "image")
    details = client.inspect(client.fork("image", "child"))
    assert (details.kind, details.guest) == ("disk", None)
    assert abs(datetime.now(UTC) - details.created) < timedelta(hours=1)
    assert sorted(client.log("child")[1].names) == ["image", "sb1@first"]
    assert {"child", "f0"} <= {node.name for node in client.tree(first)}
    assert client.resize("child", "4M").size_bytes == 4 * MIB
    assert client.limit("child", host_bytes="64M").host_bytes == 64 * MIB
    assert client.inspect("child").limits.host_bytes == 64 * MIB
    assert len(client.snapshot_many(forks[:2])) == 2
    assert client.remove(*forks).removed == [fork.name for fork in forks]
    assert client.status().disks == 2 and client.verify().ok and not client.gc().dry_run
    assert client.flatten("child").depth <= 1 < client.du().total_bytes
    assert "# TYPE lamella_" in client.metrics() and "/v1/exec:" in client.openapi()


def test_files_and_attachments(client, work, monkeypatch):
    monkeypatch.chdir(work)
    (work / "tree/etc").mkdir(parents=True)
    (work / "tree/etc/large").write_bytes(large := b'{"bytes":1}\n' + noise(1, MIB))
    image = client.import_image("tree", "image", size="32M")
    assert client.read(image, "/etc/large") == large
    odd = os.fsdecode(b"/etc/\xff")
    client.fork(image, "sb1")
    client.write("sb1", odd, "text", mode=0o600)
    assert [(one.change, one.path) for one in client.diff(image, "sb1") if not one.what] == [
        ("added", odd)
    ]
    assert [one.path for one in client.diff(image, "sb1", path=odd)] == [odd]
    assert "\n+text\n" in client.diff_patch(image, "sb1", path="/etc")
    with pytest.raises(package.NotFoundError):
        client.write("sb1", "/absent/file", "")
    with pytest.raises(package.LamellaError, match="directory"):
        client.write("sb1", "/etc", "")
    client.copy_in("tree/etc/.", "sb1", "/")
    assert client.read("sb1", "/large") == large
    assert client.copy_out("sb1", odd, "out").entries == 1
    assert ((work / "out").read_text(), (work / "out").stat().st_mode & 0o777) == ("text", 0o600)
    assert client.export("sb1", "a.tar", format="tar").file_bytes == os.path.getsize("a.tar")

    attached = client.attach("sb1", "nbd", "sb1.sock", mode=0o660)
    assert attached.drives["qemu"] and os.stat(attached.path).st_mode & 0o777 == 0o660
    assert [one.name for one in client.detach(path="sb1.sock")] == ["sb1"]


def test_retention(client):
    client.create("sb1", size="1M", expire=timedelta(hours=1))
    assert client.schedule_of("sb1").expires > datetime.now(UTC)
    assert client.expire("sb1", Fraction(1, 2) * 7200).expires > datetime.now(UTC)
    assert client.expire("sb1", None).expires is None
    for name in "abc":
        client.snapshot(f"sb1@{name}")
    keep = package.Keep(last=1)
    assert sorted(client.forget("sb1", keep, dry_run=True).removed) == ["sb1@a", "sb1@b"]
    assert [verdict.name for verdict in client.forget("sb1", keep).kept] == ["sb1@c"]
    client.schedule("sb1", every=3600, keep=keep)
    assert [(one.every_ms, one.keep) for one in client.schedules()] == [(3_600_000, keep)]
    client.expire("sb1", 0)
    wait_until(lambda: names(client, kind="disk") == [])


def test_a_disk_moves_through_a_store(connect, fleet):
    old, new = fleet.host(), fleet.host()
    here, there = connect(old.root), connect(new.root)
    assert here.set_store(fleet.store, deadline=60).deadline_ms == 60_000
    here.create("sb1", size="1M")
    old.write("sb1", b"data")
    here.wait_published(snapshot := here.snapshot("sb1@a"))
    here.push(snapshot)
    assert "sb1@a" in [one.name for one in there.ls_remote()]
    usage = there.du_store()
    assert "sb1@a" in [one.name for one in usage.names] and usage.tenants[0].needed_bytes > 0
    assert here.hand_over("sb1").name == there.pull("sb1", full=True).name == "sb1"
    assert new.read("sb1", 4) == b"data"
    assert here.remove_remote(snapshot).removed == ["sb1@a"]
    here.unset_store()
    assert here.status().store is None


def test_errors_have_their_types(client, lamella):
    client.create("sb1", size=MIB)
    for kind, call in [
        (package.ExistsError, lambda: client.create("sb1", size=MIB)),
        (package.NotFoundError, lambda: client.fork("absent", "sb2")),
        (package.NotFoundError, lambda: client.read("absent", "/file")),
        (package.InvalidError, lambda: client.inspect("sb1/log")),
        (package.InvalidError, lambda: client.inspect("..")),
        (package.InvalidError, lambda: client.remove(os.fsdecode(b"\xff"))),
        (package.InvalidError, lambda: client.create("sb2", size="large")),
        (package.InvalidError, lambda: client.run("sb1", "true", timeout=-1)),
        (package.InvalidError, lambda: client.expire("sb1", "1h")),
        (package.InvalidError, lambda: client.run("sb1", "true", env={"A=": "b"})),
        (package.InvalidError, lambda: client.snapshot("sb1", idempotency_key="a\nb")),
    ]:
        with pytest.raises(kind, match="; ") as raised:
            call()
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    with pytest.raises(TypeError, match="memroy"):
        client.run("sb1", "true", memroy="1G")
    with pytest.raises(TypeError, match="one name"):
        client.fork_many("sb1", "ab")
    with lamella.opened("sb1"), pytest.raises(package.BusyError):
        client.remove("sb1")
    assert names(client) == ["sb1"]


def test_jobs(client, fleet, connect):
    client.create("sb1", size=MIB)
    assert client.resize.submit("sb1", "2M").wait().size_bytes == 2 * MIB
    with pytest.raises(package.NotFoundError):
        client.flatten.submit("absent").wait()

    # Publishing cannot end while the store is away.
    client = connect(fleet.host().root)
    client.create("sb1", size=MIB)
    fleet.store.rename(away := fleet.work / "away")
    job = client.wait_published.submit(client.snapshot("sb1"))
    with pytest.raises(package.TimedOutError):
        job.wait(timeout=0.05)
    assert job.poll().state == "running" and job.id in [one.id for one in client.jobs()]
    client.job(job.id).cancel()
    with pytest.raises(package.CancelledError):
        job.wait()
    away.rename(fleet.store)


def test_a_call_that_is_cancelled_on_request_is_not_repeated(lamella, work):
    command = lamella.command("--json", "import", "-", "image")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as stalled:
        [job] = wait_until(lambda: lamella("jobs"))
        lamella("cancel", job["id"])
        stalled.wait(30)
        refusal = stalled.stderr.read()

    # No keyed call can be held up, so a stand-in gives the daemon's answer to one.
    def answer_once():
        with listener, listener.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 409 Conflict\r\nContent-Type: application/json\r\n")
            peer.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(refusal), refusal))
            while peer.recv(4096):
                pass

    (work / "other/run").mkdir(parents=True)
    listener = socket.create_server(str(work / "other/run/api.sock"), family=socket.AF_UNIX)
    threading.Thread(target=answer_once, daemon=True).start()
    with pytest.raises(package.CancelledError):
        package.Client(work / "other", autostart=False, retry_for=1).create("d", size=MIB)


@contextmanager
def losing_an_answer(lamella, then):
    """Gives a root whose socket leads to the daemon's, but for the answer to the first POST."""
    root = lamella.work / "relay"
    (root / "run").mkdir(parents=True)
    listener = socket.create_server(str(root / "run/api.sock"), family=socket.AF_UNIX)

    def relay(caller, daemon):
        request = caller.recv(65536)
        while request.startswith(b"POST") and not request.endswith(b"}"):
            request += caller.recv(65536)
        daemon.connect(str(lamella.root / "run/api.sock"))
        daemon.sendall(request)
        answer = daemon.makefile("rb").read()
        if request.startswith(b"POST") and actions:
            actions.pop()()
        else:
            caller.sendall(answer)

    def serve():
        while not done.is_set():
            with listener.accept()[0] as caller, socket.socket(socket.AF_UNIX) as daemon:
                if not done.is_set():
                    relay(caller, daemon)

    actions, done = [then], threading.Event()
    with listener, ThreadPoolExecutor() as pool, socket.socket(socket.AF_UNIX) as waker:
        served = pool.submit(serve)
        try:
            yield root
        finally:
            done.set()
            waker.connect(listener.getsockname())
            served.result()
            shutil.rmtree(root)
    assert not actions


def test_a_lost_answer_is_asked_for_again_across_a_restart(connect, lamella):
    def restart():
        kill(lamella("status")["pid"])
        lamella("status")

    lamella("create", "sb1", "--size", "1M")
    with losing_an_answer(lamella, restart) as root:
        snapshot = connect(root).snapshot("sb1")
    with losing_an_answer(lamella, restart) as root:
        assert connect(root).fork(snapshot, "sb2").name == "sb2"
    assert sorted(lamella.names()) == ["sb1", snapshot.name, "sb2"]

    # A removal has no key, and a second would be refused.
    with losing_an_answer(lamella, restart) as root, pytest.raises(package.NoAnswerError):
        connect(root).remove("sb2")
    assert "sb2" not in lamella.names()


def test_it_starts_the_daemon_or_waits_for_a_restart(connect, lamella, monkeypatch):
    monkeypatch.setenv("LAMELLA_NO_AUTOSTART", "1")
    patient = connect(lamella.root, retry_for=PATIENCE)
    with pytest.raises(package.UnreachableError, match="no daemon serves"):
        patient.status()
    monkeypatch.delenv("LAMELLA_NO_AUTOSTART")
    with pytest.raises(package.UnreachableError, match="cannot run"):
        connect(lamella.root, program="/absent").status()

    client = connect(lamella.root)
    kill(first := client.status().pid)
    assert client.status().pid == patient.status().pid != first
    stopped = client.shutdown()
    wait_until(lambda: not is_running(stopped.pid))
    restart = threading.Timer(0.2, lamella, ["status"])
    restart.start()
    assert patient.create("sb1", size=MIB).name == "sb1"
    restart.join()


def test_a_root_that_is_refused_says_why(connect, work):
    (work / "format").write_text("lamella root 999\n")
    with pytest.raises(package.UnsupportedError, match="format 999"):
        connect(work).status()


def test_a_root_may_be_longer_than_a_sockets_path(connect, work):
    deep = Lamella(work, work / ("d" * 120))
    try:
        assert connect(deep.root).status().root == str(deep.root)
    finally:
        deep.close()


def test_it_finds_the_root_that_the_cli_does(work, monkeypatch):
    monkeypatch.chdir(work)
    (work / ".local/share/lamella").mkdir(parents=True)
    (work / ".local/share/lamella/format").write_text("lamella root 999\n")
    for name in ("LAMELLA_ROOT", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, "")
    for name, value, root in [
        ("HOME", work, work / ".local/share/lamella"),
        ("XDG_DATA_HOME", "relative", work / ".local/share/lamella"),
        ("XDG_DATA_HOME", work / "data", work / "data/lamella"),
        ("LAMELLA_ROOT", "chosen/", work / "chosen"),
    ]:
        monkeypatch.setenv(name, str(value))
        root.mkdir(parents=True, exist_ok=True)
        (root / "format").write_text("lamella root 999\n")  # So that the CLI names it, and stops.
        told = subprocess.run([BUILD / "lamella", "ls"], capture_output=True, text=True).stderr
        assert package.Client().root == root and f"the root {root} " in told


def test_a_sandbox_leaves_only_what_is_kept(client):
    client.create("base", size=MIB)
    client.snapshot(client.fork("base", "named").name + "@older")
    with pytest.raises(package.ExistsError), client.sandbox("base", "named"):
        pass
    client.remove("named")
    with pytest.raises(KeyError), client.sandbox("base", "named", labels={"a": "b"}) as box:
        box.rollback(box.snapshot())
        with pytest.raises(package.InvalidError):
            box.rollback("base@other")
        assert names(client, labels={"a": "b"}) == ["named"]
        raise KeyError
    with client.sandbox("base") as box:
        client.remove(box)
    assert names(client) == ["base", "named@older"]

    with client.sandbox("base", expire=3600) as box:
        snapshot = box.snapshot("good")
        box.keep()
    assert names(client, prefix=box.name) == [box.name, snapshot.name]
    assert client.schedule_of(box).expires is None


def test_an_interrupted_fork_is_removed(lamella):
    lamella("create", "base", "--size", "1M")
    with (
        losing_an_answer(lamella, lambda: os.kill(os.getpid(), signal.SIGUSR1)) as root,
        pytest.raises(KeyboardInterrupt),
    ):
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        try:
            with package.Client(root).sandbox("base"):
                threading.Event().wait(PATIENCE)
        finally:
            signal.signal(signal.SIGUSR1, before)
    assert lamella.names() == ["base"]


@pytest.mark.guest
def test_the_agents_loop(lamella, busybox):
    client = package.Client(lamella.root)
    with client.sandbox(busybox, env={"A": "1"}, **SMALL_GUEST) as box:
        before = box.snapshot()
        box.start()
        box.write("/script", "#!/bin/sh\necho $A$B | tee /made; exit 3", mode=0o755)
        result = box.run(["/script"], env={"B": "2"})
        assert (result.status, result.ok, result.stdout) == (3, False, "12\n")
        added = {change.path for change in box.diff(before) if change.change == "added"}
        assert {"/made", "/script"} <= added and box.read("/made") == b"12\n"

        assert box.run("cat", stdin=b"\xff\0").raw_stdout == b"\xff\0"
        pieces = []
        result = box.run("seq 9999; echo long >&2", on_stdout=pieces.append, max_output=2)
        assert b"".join(pieces).split() == [b"%d" % number for number in range(1, 10000)]
        assert (result.stdout, result.stderr, result.truncated) == ("", "lo", True)
        with pytest.raises(package.CommandError, match="out of time"):
            box.run("sleep 1000", timeout=0.1, check=True)
        assert client.exec.submit(box, "echo later").wait().stdout == "later\n"

        box.rollback(before, discard=True)
        assert box.run("test -e /made").status == 1 and client.inspect(box).guest.detached
    assert lamella.names() == [busybox] and guest_files(lamella) == []


@pytest.mark.guest
def test_cancelling_a_task_ends_its_command(lamella, busybox):
    async def main():
        client = package.AsyncClient(lamella.root)
        async with client.sandbox(busybox, env={"A": "1"}, **SMALL_GUEST) as box:
            before, going = await box.snapshot(), asyncio.Event()
            script = "echo $A$B >/made; echo going; sleep 1000"
            run = box.run(script, env={"B": "2"}, on_stdout=lambda _: going.set())
            task = asyncio.create_task(run)
            await asyncio.wait_for(going.wait(), PATIENCE)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            saved = (await box.rollback(before)).saved
            assert await client.read(saved, "/made") == b"12\n"
            assert await box.diff(before) == []

    asyncio.run(main())
    assert lamella.names() == [busybox]
