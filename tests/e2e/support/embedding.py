"""Installs the build, and drives library_host.c on the installed library."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from driver import BUILD, REPO, processes, tool

HEADER = (REPO / "include/lamella/lamella.h").read_text()
STATUSES = {int(code): name for name, code in re.findall(r"LAMELLA_(\w+) = (\d+)", HEADER)}


class Installed:
    """A copy that has been moved since it was installed."""

    def __init__(self, directory):
        self.prefix = directory / "moved"
        # The component is everything. Naming it spares install_manifest.txt, which may be root's.
        everything = ["--component", "Unspecified"]
        tool("cmake", "--install", BUILD, "--prefix", directory / "first", *everything)
        (directory / "first").rename(self.prefix)
        (self.library,) = self.prefix.glob("lib*/**/liblamella.so")
        self.needed = set(re.findall(r"NEEDED +lib(\S+)\.so", tool("objdump", "-p", self.library)))
        self.flags = ["-Wall", "-Wextra", "-Werror"]
        if "asan" in self.needed:
            self.flags.append("-fsanitize=address,undefined")
        self.host = self.compile(REPO / "tests/e2e/support/library_host.c", "-O1", "-pthread")

    def pkg_config(self, *options):
        return tool("pkg-config", *options, self.library.parent / "pkgconfig/lamella.pc").split()

    def compile(self, source, *flags):
        program = self.prefix.parent / source.stem
        found = [*self.pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{self.library.parent}"]
        tool("cc", *self.flags, *flags, source, "-o", program, *found)
        return program


class Host:
    def __init__(self, program, root, **environment):
        self.root = root
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [program], stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=os.environ | environment
        )
        self.pid = self.process.pid
        _, self.version = self._answer()

    def _answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        status, _, rest = line.rstrip("\n").partition(" ")
        return STATUSES[int(status)], rest

    def _ask(self, words):
        print(
            *("-" if word is None else word for word in words), file=self.process.stdin, flush=True
        )
        return self._answer()

    def __call__(self, *words):
        """Must succeed. Returns the result."""
        status, rest = self._ask(words)
        assert status == "OK", rest
        return int(rest) if rest.isdigit() else rest

    def refuses(self, expected, *words):
        """Must fail with that status, and give a cause and a next step. Returns the message."""
        status, message = self._ask(words)
        assert status == expected and "; " in message, (status, message)
        return message

    def open(self, ref):
        self("open", self.root, ref)

    def store(self, name, base=None):
        return self("store", self.root, name, base)

    def children(self):
        return processes("--parent", self.pid)

    def footprint(self):
        """Its descriptors and threads."""
        return [sorted(os.listdir(f"/proc/{self.pid}/{part}")) for part in ("fd", "task")]

    def end(self):
        """It must have printed nothing but its answers, and end well unless a test killed it."""
        try:
            assert self.process.communicate(timeout=60) == ("", "")
            assert self.process.returncode in (0, -9)
        finally:
            self.process.kill()


@pytest.fixture(scope="session")
def installed():
    with tempfile.TemporaryDirectory(prefix="lam-") as directory:
        yield Installed(Path(directory))


@pytest.fixture
def host(installed, lamella):
    """A process with liblamella in it, on the root of `lamella`."""
    process = Host(installed.host, lamella.root)
    yield process
    process.end()
