"""What the CSI driver asks of a store: names by pattern, a disk's owner, and adopted snapshots."""

import pytest
from driver import wait_until

import lamella as package


@pytest.fixture
def clients(fleet):
    return [package.Client(fleet.host().root) for _ in range(2)]


def test_names_are_listed_by_pattern(clients):
    here, there = clients
    for disk in ("a", "ab"):
        here.create(disk, size="1M")
        here.push(disk)
        for name in ("one", "two"):
            here.push(here.snapshot(f"{disk}@{name}"))
    for pattern, expected in [
        ("a", "a"),
        ("a@*", "a@one a@two"),
        ("*@one", "a@one ab@one"),
        ("a*@t*", "a@two ab@two"),
        ("ab*", "ab ab@one ab@two"),
        ("a?*", "a@one a@two ab ab@one ab@two"),
        ("b", ""),
        ("b@*", ""),
    ]:
        assert [one.name for one in there.ls_remote(match=pattern)] == expected.split()
    for pattern in ("../a", "../a@*", "../a*"):
        with pytest.raises(package.InvalidError):
            there.ls_remote(match=pattern)


def test_the_store_tells_who_has_a_disk(clients):
    here, there = clients
    first, second = (client.status().store.host for client in clients)
    here.create("sb1", size="1M")
    with pytest.raises(package.NotFoundError):
        there.owner_of("sb1")
    here.push("sb1")
    here.push(here.snapshot("sb1@a"))
    owner = there.owner_of("sb1", newest=True)
    assert (owner.host, owner.handed_over, owner.newest.name) == (first, False, "sb1@a")
    here.hand_over("sb1")
    assert there.owner_of("sb1").handed_over
    there.pull("sb1")
    owner = here.owner_of("sb1")
    assert (owner.host, owner.handed_over, owner.newest) == (second, False, None)


def test_a_snapshot_that_is_pulled_as_automatic_falls_under_the_schedule(clients):
    here, there = clients
    here.create("sb1", size="1M")
    for name in ("automatic", "named"):
        here.push(here.snapshot(f"sb1@{name}"))
    here.hand_over("sb1")
    with pytest.raises(package.InvalidError):
        there.pull("sb1", automatic=True)
    there.pull("sb1")
    there.pull("sb1@named")
    for _ in range(2):
        there.pull("sb1@automatic", automatic=True)
    there.resize("sb1", "2M")
    there.schedule("sb1", every=1, keep=package.Keep(last=1), remote=True)
    wait_until(lambda: not there.ls_remote(match="sb1@automatic"))
    assert there.ls_remote(match="sb1@named")
