"""Fixtures for the end-to-end tests, which drive the built programs as a user would."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from driver import Lamella
from stores import Bucket, Proxy, s3_server

# Debian 13 keeps /tmp in memory, where large disks do not fit and no read is ever cold.
tempfile.tempdir = os.environ.get("TMPDIR", "/var/tmp")

pytest_plugins = [
    "mounting",  # Before those that import it.
    "api_driver",
    "confinement",
    "clients",
    "embedding",
    "fleet",
    "nested",
    "networks",
    "small_hosts",
    "vmms",
]


@pytest.fixture
def work():
    """A scratch directory whose path is short enough for sockets."""
    path = Path(tempfile.mkdtemp(prefix="lam-"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def lamella(work):
    """A fresh root. Its daemon and workers are stopped afterwards, and must not have crashed."""
    driver = Lamella(work)
    yield driver
    driver.close()


@pytest.fixture(scope="session")
def s3_address():
    """The host and port of an S3 server, which tests share."""
    with tempfile.TemporaryDirectory(prefix="lam-") as place, s3_server(Path(place)) as host:
        yield host


@pytest.fixture
def bucket(s3_address, work):
    return Bucket(s3_address, work)


@pytest.fixture
def proxy(bucket):
    with Proxy(bucket).serving() as server:
        yield server
