"""Several roots on one directory store."""

import os
import random

import pytest
from driver import Lamella, processes

# The sizes that the documents speak of take minutes, so by default the tests run smaller.
FULL_SIZE = os.environ.get("LAMELLA_FULL_SIZE") == "1"


def noise(seed, length):
    return random.Random(seed).randbytes(length)


class Fleet:
    def __init__(self, work):
        self.work = work
        self.store = work / "store"
        self.hosts = []

    def host(self, *options):
        place = self.work / f"h{len(self.hosts)}"
        place.mkdir()
        self.hosts.append(Lamella(place))
        self.hosts[-1]("store", "set", self.store, *options)
        return self.hosts[-1]

    def objects(self, pattern="**/*"):
        found = (path for path in self.store.glob(pattern) if path.is_file())
        return sorted(path for path in found if "/." not in str(path.relative_to(self.work)))

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.objects())


def import_bytes(host, name, data, *options):
    source = host.work / "source.img"
    source.write_bytes(data)
    host("import", source, name, "--format", "raw", *options)
    source.unlink()


def exported(host, ref):
    host("export", ref, host.work / "out.img")
    return (host.work / "out.img").read_bytes()


def received(host):
    return host("status")["store"]["received_bytes"]


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x40]))


@pytest.fixture
def fleet(work):
    hosts = Fleet(work)
    yield hosts
    for host in hosts.hosts:
        host.close()


def standbys(host):
    return processes("--full", f" {host.root} standby$")
