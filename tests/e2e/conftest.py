"""Fixtures for the end-to-end tests, which drive the built programs as a user would."""

import shutil
import tempfile
from pathlib import Path

import pytest
from driver import Lamella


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
