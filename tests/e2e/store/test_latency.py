"""The store's latency is hidden. These count requests, round trips and bytes, and time nothing."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from driver import KIB, MIB, Lamella, wait_until
from fleet import exported, import_bytes, noise, received

from lamella import Client

BLOCK = 4 * KIB


@pytest.fixture
def hosts(work, proxy):
    """Two roots that use the bucket through the proxy."""
    with ExitStack() as stack:
        roots = []
        for name in "ab":
            (work / name).mkdir()
            roots.append(Lamella(work / name))
            stack.callback(roots[-1].close)
            done = roots[-1].run("store", "set", proxy.bucket.url, env=proxy.environment())
            assert done.returncode == 0, done.stderr
        yield roots


def requests_for(proxy, method, part):
    return [one for one in list(proxy.requests) if one.method == method and part in one.key]


def run_with_at_once(count, proxy, method, part, command):
    """Holds those requests back until that many are waiting, and then lets the command finish."""
    proxy.requests.clear()
    with ThreadPoolExecutor() as pool:
        with proxy.being("held", lambda one: one.method == method and part in one.key):
            result = pool.submit(command)
            wait_until(lambda: result.done() or len(requests_for(proxy, method, part)) >= count, 60)
            assert not result.done(), result.result()
            assert not any(one.status for one in requests_for(proxy, method, part))
        return result.result()


def change_disks(root, count, content):
    names = [f"d{number}" for number in range(count)]
    for number, name in enumerate(names):
        root("create", name, "--size", "1M")
        root.write(name, content(number))
    return names


@pytest.mark.parametrize("repeats_a_block", [False, True])
def test_a_small_change_is_published_in_seven_round_trips(hosts, proxy, repeats_a_block):
    root = hosts[0]
    root("create", "d", "--size", "1M")
    with root.opened("d") as disk:
        disk.pwrite(noise(0, BLOCK), 0)
        root("snapshot", "d", "--wait", "store")
        proxy.delay, counts = 0.1, []
        # A thread that starts late can make the chain look longer, but never shorter.
        while len(counts) < 8 and min(counts, default=8) > 7:
            change = noise(len(counts) + 1, BLOCK) + (noise(0, BLOCK) if repeats_a_block else b"")
            disk.pwrite(change, BLOCK)
            proxy.requests.clear()
            root("snapshot", "d", "--wait", "store")
            counts.append(max(one.round_trip for one in proxy.requests))
    assert min(counts) == 7, proxy.requests
    assert proxy.bucket.sizes("intents/") == {}


def test_many_disks_publish_at_once_and_share_writes_of_the_pins(hosts, proxy):
    root = hosts[0]
    names = change_disks(root, 36, lambda number: noise(number, BLOCK))
    proxy.requests.clear()
    with proxy.being("held", lambda one: one.method == "PUT" and "/packs/" in one.key):
        with proxy.being("held", lambda one: one.key.startswith("pins/")):
            root("snapshot", *names)
            wait_until(lambda: len(requests_for(proxy, "GET", "owners/")) == 32, 60)
        wait_until(lambda: len(requests_for(proxy, "PUT", "/packs/")) == 32, 60)
        assert len(requests_for(proxy, "PUT", "pins/")) <= 4
        assert len(requests_for(proxy, "GET", "owners/")) == 32
    wait_until(lambda: len(root("ls", "--remote")) == len(names), 60)


def test_a_disk_publishes_in_order_and_holds_up_no_other(hosts, proxy):
    root = hosts[0]
    change_disks(root, 2, lambda number: noise(number, BLOCK))
    order = [f"refs/snapshots/d0/{number}" for number in range(20)]
    with proxy.being("held", lambda one: one.method == "PUT" and one.key == order[0]):
        for number in range(len(order)):
            root("snapshot", f"d0@{number}")
        root("snapshot", "d1", "--wait", "store")
    root("snapshot", "d0", "--wait", "store")
    written = [one.key for one in requests_for(proxy, "PUT", "refs/snapshots/d0/")]
    assert written[:-1] == order


def test_a_disk_waits_for_a_pack_that_another_is_still_sending(hosts, proxy):
    root = hosts[0]
    change_disks(root, 2, lambda number: noise(0, BLOCK))
    import_bytes(root, "other", noise(1, BLOCK))
    root("push", "other")
    proxy.requests.clear()
    with proxy.being("held", lambda one: one.method == "PUT" and "/packs/" in one.key):
        root("snapshot", "d0@one")
        wait_until(lambda: requests_for(proxy, "PUT", "/packs/"))
        root("snapshot", "d1@one")
        wait_until(lambda: len(requests_for(proxy, "PUT", ".places")) == 2)
        root("ls", "--remote")
    wait_until(lambda: len(root("ls", "--remote")) == 3)
    assert len(requests_for(proxy, "PUT", "/packs/")) == 1
    assert exported(root, "d1@one")[:BLOCK] == noise(0, BLOCK)


def test_layers_are_pulled_and_names_are_removed_at_once(hosts, proxy):
    first, second = hosts
    first("create", "d", "--size", "1M")
    with first.opened("d") as disk:
        for number in range(41):
            if number < 16:
                disk.pwrite(noise(number, BLOCK), number * BLOCK)
            first("snapshot", f"d@{number}")
    first("push", "d@40")

    run_with_at_once(32, proxy, "GET", "/layers/", lambda: second("pull", "d@40"))
    run_with_at_once(16, proxy, "GET", "/packs/", lambda: second("pull", "d@40", "--full"))
    assert exported(second, "d@40") == exported(first, "d@40")

    names = [f"d@{number}" for number in range(16)]
    run_with_at_once(16, proxy, "DELETE", "refs/", lambda: first("rm", "--remote", *names))
    forget = ("forget", "d", "--keep-last", "1", "--remote")
    run_with_at_once(24, proxy, "DELETE", "refs/", lambda: first(*forget))
    assert [one["name"] for one in first("ls", "--remote")] == ["d@40"]


@pytest.mark.heavy
def test_bulk_transfers_use_many_connections(hosts, proxy):
    first, second = hosts
    data = noise(1, 100 * MIB)
    import_bytes(first, "base", data)
    run_with_at_once(12, proxy, "PUT", "/packs/", lambda: first("push", "base"))
    run_with_at_once(16, proxy, "GET", "/packs/", lambda: second("pull", "base", "--full"))
    assert exported(second, "base") == data


def publish_aged_disk(root, size):
    """Publishes d@7, whose base has had eight rounds of scattered writes. Returns its content."""
    content, pick = bytearray(noise(1, size)), random.Random(2)
    root("create", "d", "--size", size)
    with root.opened("d") as disk:
        disk.pwrite(content, 0)
        root("snapshot", "d@fresh")
        for number in range(8):
            for at in pick.choices(range(0, size, BLOCK), k=size // BLOCK // 16):
                content[at : at + BLOCK] = block = pick.randbytes(BLOCK)
                disk.pwrite(block, at)
            root("snapshot", f"d@{number}", "--wait", "store")
    return content


@pytest.mark.parametrize("step", [16 * KIB, MIB])
def test_an_aged_disk_is_read_ahead_in_all_its_layers(fleet, step):
    one, two = fleet.host(), fleet.host()
    content = publish_aged_disk(one, 24 * MIB)
    two("pull", "d@7")
    before = two("status")["store"]["requests"]
    with two.opened("d@7") as disk:
        assert b"".join(disk.pread(step, at) for at in range(0, len(content), step)) == content
    assert received(two) < 1.2 * fleet.stored_bytes()
    assert two("status")["store"]["requests"] - before < 120  # There are some 570 frames.


def test_scattered_reads_of_an_aged_disk_fetch_little(fleet):
    one, two = fleet.host(), fleet.host()
    content = publish_aged_disk(one, 24 * MIB)
    two("pull", "d@7")
    before = received(two)
    with two.opened("d@7") as disk:
        for at in range(23 * MIB, 0, -2 * MIB):
            assert disk.pread(16 * KIB, at) == content[at : at + 16 * KIB]
    assert received(two) - before <= 12 * 4 * 65 * KIB  # At most a frame for each block.


def test_reading_ahead_passes_over_what_is_overwritten(fleet):
    one, two = fleet.host(), fleet.host()
    one("create", "d", "--size", "8M")
    one.write("d", noise(1, 8 * MIB))
    one("snapshot", "d@old")
    one.write("d", noise(2, 8 * MIB - BLOCK), BLOCK)
    one("snapshot", "d@new", "--wait", "store")
    two("pull", "d@new")
    with two.opened("d@new") as disk:
        for at in range(0, 8 * MIB, 64 * KIB):
            disk.pread(64 * KIB, at)
    assert received(two) < 9 * MIB


def test_a_listing_by_pattern_leaves_other_names_alone(hosts, proxy):
    root = hosts[0]

    def bytes_listed():
        proxy.requests.clear()
        assert [one.name for one in Client(root.root).ls_remote(match="wanted*")] == ["wanted"]
        return sum(one.downloaded for one in proxy.requests if not one.key)

    root("create", "wanted", "--size", "1M")
    root("push", "wanted")
    alone = bytes_listed()
    for name in change_disks(root, 3, lambda number: noise(number, BLOCK)):
        root("push", name)
        root("snapshot", name, "--wait", "store")
    assert 0 < alone == bytes_listed()
