"""Moving a disk between hosts, on a directory and on a real S3 server."""

import json
import subprocess
import time
from contextlib import ExitStack

import pytest
from driver import KIB, MIB, Lamella, connected, kill, wait_until
from fleet import noise
from stores import Proxy


@pytest.fixture
def s3_host(work, bucket):
    """Makes roots, each of which reaches the bucket through its own `proxy`."""
    with ExitStack() as stack:

        def make():
            place = work / f"s3-{len(list(work.glob('s3-*')))}"
            place.mkdir()
            host = Lamella(place)
            host.proxy = stack.enter_context(Proxy(bucket).serving())
            stack.callback(host.close)
            start(host)
            return host

        yield make


def start(host):
    """A daemon has a bucket's credentials only from the command that sets the store."""
    if hasattr(host, "proxy"):
        done = host.run("store", "set", host.proxy.bucket.url, env=host.proxy.environment())
        assert done.returncode == 0, done.stderr


@pytest.fixture(params=["directory", "s3"])
def new_host(request):
    if request.param == "s3":
        return request.getfixturevalue("s3_host")
    return request.getfixturevalue("fleet").host


def name_of(host):
    return host("status")["store"]["host"]


def moved(host):
    return {one["name"]: one["host"] for one in host("status")["store"]["moved"]}


def remote_names(host):
    return [one["name"] for one in host("ls", "--remote")]


def publish(host, name, data):
    disk = name.partition("@")[0]
    if disk not in host.names():
        host("create", disk, "--size", "8M")
    host.write(disk, data)
    host("snapshot", name, "--wait", "store")


def begin(host, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(host.command("--json", *words), **pipes)


def puts(part):
    return lambda request: request.method == "PUT" and part in request.key


def await_request(host, picks):
    wait_until(lambda: any(picks(one) and not one.status for one in host.proxy.requests), 60)


def test_both_hosts_of_a_quick_move_can_publish_snapshots_that_are_named_for_the_time(fleet):
    old, new = fleet.host(), fleet.host()
    old("create", "d", "--size", "8M")
    time.sleep(1 - time.time() % 1)  # So that all could happen in one second.
    old("snapshot", "d", "--wait", "store")
    old("hand-over", "d")
    new("pull", "d")
    new("resize", "d", "16M", "--capacity-only")
    new("snapshot", "d", "--wait", "store")
    assert len([name for name in remote_names(new) if name.startswith("d@")]) == 2


def test_both_hosts_of_a_quick_move_can_publish_what_a_rollback_saved(fleet):
    def roll_back_and_push(host, size):
        host("snapshot", f"d@{size}")
        host("resize", "d", size, "--capacity-only")
        host("rollback", f"d@{size}")
        host("push", *(name for name in host.names() if "before-rollback" in name))

    old, new = fleet.host(), fleet.host()
    old("create", "d", "--size", "8M")
    time.sleep(1 - time.time() % 1)
    roll_back_and_push(old, "16M")
    old("hand-over", "d")
    new("pull", "d")
    roll_back_and_push(new, "24M")
    assert len([name for name in remote_names(new) if "before-rollback" in name]) == 2


def test_a_disk_is_handed_over_with_its_last_change_and_back(new_host):
    old, new = new_host(), new_host()
    data = noise(1, 2 * MIB)
    old("create", "d", "--size", "8M")
    with connected(old.attach_nbd("d")) as disk:
        disk.pwrite(data, 0)
        old("push", "d")
        disk.pwrite(b"last", 4 * MIB)
        assert "a client is connected" in old.refuses("hand-over", "d")
    old("detach", "d")
    sent = old("status")["store"]["sent_bytes"]
    assert old("hand-over", "d") == {"name": "d", "detached": False, "last_change_bytes": 4 * KIB}
    assert old("status")["store"]["sent_bytes"] - sent < 32 * KIB
    assert moved(old) == {"d": None}
    assert "has been handed over" in old.refuses("push", "d")

    assert new("pull", "d")["previous_host"] == name_of(old)
    assert new.read("d", 4 * MIB + 4) == data + bytes(2 * MIB) + b"last"
    assert f"'{name_of(new)}' has taken 'd' over" in old.refuses("push", "d", "--replace")
    with connected(new.attach_nbd("d")) as disk:
        disk.pwrite(b"back", 0)
        assert new("hand-over", "d", "--force")["detached"]

    assert "stands here for something else" in old.refuses("pull", "d")
    old("rm", "d")
    old("pull", "d")
    assert old.read("d", 4) == b"back" and moved(old) == {}
    old("snapshot", "d@home", "--wait", "store")


def test_a_take_over_starts_from_the_newest_snapshot_and_fences_the_old_host(new_host):
    old, new = new_host(), new_host()
    publish(old, "d@z", b"older")
    publish(old, "d@a", b"newer")
    old("rm", "d@z", "--remote")
    old("push", "d@z")  # The last to be published, and not the newest.
    old.write("d", b"unsent")
    kill(old("status")["pid"])

    assert "no snapshot of a disk" in new.refuses("pull", "e", "--take-over")
    assert "only a disk" in new.refuses("pull", "d@a", "--take-over")
    taken = new("pull", "d", "--take-over")
    assert (taken["from"], taken["kind"]) == ("d@a", "disk") and 0 < taken["age_ms"] < 600_000
    assert new.read("d", 5) == b"newer"
    assert "as of d@a" in new.run("pull", "d", "--take-over").stdout

    start(old)
    assert wait_until(lambda: moved(old)) == {"d": name_of(new)}
    assert taken["previous_host"] == name_of(old)
    assert f"taken over by {name_of(new)}" in old.run("status").stdout
    old("snapshot", "d@late")
    publish(old, "other@s", b"goes on")
    wait_until(lambda: old("status")["store"]["waiting"] == 0)
    assert [one["name"] for one in old("status")["store"]["refused"]] == ["d@late"]
    assert old("forget", "d", "--keep-last", "2", "--remote")["removed_remote"] == []
    assert remote_names(new) == ["d@a", "d@z", "other@s"]
    assert old.read("d@late", 6) == b"unsent"

    # The new host's serials are lower than the old one's, and its snapshots newer all the same.
    publish(new, "d@next", b"third")
    old("fork", "d", "rescued")
    old("rm", "d")
    assert old("pull", "d", "--take-over")["from"] == "d@next"
    new("rm", "--remote", "d@a", "d@z", "d@next")
    new("push", "d")  # A name with nothing under it is anybody's.
    assert new("verify", "--store")["ok"]


def test_automatic_snapshots_of_two_hosts_get_different_names(fleet):
    """Their names tell the time to a second, and a disk can move in less."""
    hosts = [fleet.host(), fleet.host()]
    hosts[0]("create", "d", "--size", "8M")
    taken = []
    for turn in range(4):
        here, there = hosts[turn % 2], hosts[1 - turn % 2]
        here.write("d", noise(turn, KIB))
        here("schedule", "d", "--every", "1s")
        taken += wait_until(lambda here=here: [one for one in here.names() if "@auto-" in one])
        here("hand-over", "d")
        there("pull", "d")
        here("rm", *here.names())
    assert len(set(taken)) == 4


def test_a_take_over_passes_over_an_abandoned_snapshot(fleet):
    old, new = fleet.host(), fleet.host()
    publish(old, "d@good", b"good")
    publish(old, "d@bad", b"junk")
    old("rollback", "d@good", "--discard")
    old("rm", "d@bad")
    old("push", "d")
    assert new("pull", "d", "--take-over")["from"] == "d"


def test_a_snapshot_that_was_never_published_does_not_hold_a_disk_back(fleet, lamella):
    lamella("create", "d", "--size", "8M")
    lamella.write("d", b"good")
    for name in ("d@good", "d@local"):
        lamella("snapshot", name)
    lamella("store", "set", fleet.store)
    lamella.write("d", b"junk")
    lamella("snapshot", "d@bad")
    lamella("push", "d@bad")
    lamella("rollback", "d@good", "--discard")
    lamella("rm", "d@bad")
    lamella("push", "d")
    assert fleet.host()("pull", "d", "--take-over")["from"] == "d"


@pytest.mark.parametrize("pushed_again", [False, True])
def test_a_disk_ranks_as_of_its_push_however_late_it_arrives(s3_host, pushed_again):
    old, new = s3_host(), s3_host()
    old("create", "d", "--size", "8M", "--local")
    old.write("d", b"older")
    old("snapshot", "d@old")
    old("rollback", "d@old", "--discard")
    with old.proxy.being("down"):
        assert "not in the store yet" in old.refuses("push", "d", "--timeout", "10ms")
        old.write("d", b"newer")
        old("snapshot", "d@new")
        if pushed_again:
            old("rollback", "d@old", "--discard")
            assert "not in the store yet" in old.refuses("push", "d", "--timeout", "10ms")
    wait_until(lambda: old("status")["store"]["waiting"] == 0)
    old("push", "d@new")
    assert new("pull", "d", "--take-over")["from"] == ("d" if pushed_again else "d@new")


def test_a_snapshot_that_is_pulled_and_pushed_again_is_no_newer(fleet):
    old, new = fleet.host(), fleet.host()
    publish(old, "d@z", b"older")
    publish(old, "d@a", b"newer")
    old("rm", "d@z")
    old("pull", "d@z", "--full")
    old("rm", "d@z", "--remote")
    old("push", "d@z")
    old("push", "d@z", "--replace")
    assert new("pull", "d", "--take-over")["from"] == "d@a"


@pytest.mark.parametrize("step", ["packs/", "intents/", "refs/"])
def test_a_publish_under_way_counts_before_the_take_over_or_never(s3_host, step):
    old, new = s3_host(), s3_host()
    old("create", "d", "--size", "8M")
    old.write("d", b"first")
    old("push", "d")
    old.write("d", b"stuck")
    with old.proxy.being("stalled", puts(step)):
        pushing = begin(old, "push", "d", "--replace", "--timeout", "2m")
        await_request(old, puts(step))
        new("pull", "d", "--take-over")
        assert new.read("d", 5) == (b"stuck" if step == "refs/" else b"first")
        new.write("d", b"third")
        new("push", "d")
        before = new("ls", "--remote")
    assert "has taken 'd' over" in pushing.communicate(timeout=180)[1]
    assert new("ls", "--remote") == before and before[0]["host"] == name_of(new)
    assert moved(old) == {"d": name_of(new)} and old.read("d", 5) == b"stuck"
    assert new.proxy.bucket.sizes("intents/") == {}


def test_what_a_dead_publisher_left_is_used_and_collected(s3_host):
    old, new = s3_host(), s3_host()
    publish(old, "d@a", b"first")
    old.write("d", b"stuck")
    with old.proxy.being("stalled", puts("refs/")):
        old("snapshot", "d@b")
        await_request(old, puts("refs/"))
        dead = name_of(old)
        kill(old("status")["pid"])
    assert new("pull", "d", "--take-over")["from"] == "d@b"
    new("store", "forget-host", dead)
    new("gc", "--store")
    assert new.proxy.bucket.sizes("intents/") == {} and new.read("d", 5) == b"stuck"


def test_of_two_take_overs_from_the_same_owner_one_fails(s3_host):
    old, *rivals = s3_host(), s3_host(), s3_host()
    publish(old, "d@a", b"first")
    with ExitStack() as held:
        for host in rivals:
            held.enter_context(host.proxy.being("stalled", puts("owners/")))
        pulls = [begin(host, "pull", "d", "--take-over") for host in rivals]
        for host in rivals:
            await_request(host, puts("owners/"))
    errors = [pull.communicate(timeout=180)[1] for pull in pulls]
    assert sorted(pull.returncode for pull in pulls) == [0, 1]
    assert json.loads("".join(errors))["error"]["code"] == "busy"
    assert [host.names() for host in rivals] == [[] if error else ["d"] for error in errors]


def test_racing_take_overs_leave_one_host_that_can_publish(new_host):
    hosts = [new_host() for _ in range(3)]
    for disk in ("a", "b", "c"):
        publish(hosts[0], f"{disk}@s", b"first")
        for pull in [begin(host, "pull", disk, "--take-over") for host in hosts[1:]]:
            pull.communicate(timeout=180)
        assert sorted(host.run("push", disk).returncode for host in hosts) == [0, 1, 1]


def test_a_take_over_mends_a_damaged_record_and_a_purge_removes_it(fleet):
    old, new = fleet.host(), fleet.host()
    old("create", "d", "--size", "8M", "--tenant", "acme")
    old("hand-over", "d")
    new("pull", "d")
    (fleet.store / "owners" / "d").write_text("nonsense")
    assert "--take-over" in new.refuses("push", "d")
    new("pull", "d", "--take-over")
    new("push", "d")
    new("purge", "--tenant", "acme")
    assert fleet.objects("owners/*") == []
