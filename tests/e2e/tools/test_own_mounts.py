"""Tests that run at the same time must not hold on to each other's file systems."""

import os
import subprocess

import pytest
from driver import tool, wait_until
from mounting import needs_loop, traces


@needs_loop
@pytest.mark.skipif(os.getppid() == 0, reason="our parent is outside this PID namespace")
def test_a_mount_namespace_made_elsewhere_keeps_no_file_system_of_ours(work):
    (work / "top").mkdir()
    tool("mke2fs", "-q", work / "image", "8M")
    tool("mount", "-o", "loop", work / "image", work / "top")
    words = ["nsenter", f"--target={os.getppid()}", "--mount"]
    words += ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        started = other.stdout.readline()
        tool("umount", work / "top")
        assert started
        wait_until(lambda: traces(work) == [])
