"""A new Debian system, booted with its own systemd in a container. It takes root.

LAMELLA_SUITE names its release.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import manual
from driver import BUILD, NO_METADATA, REPO, tool, wait_until

SUITE = os.environ.get("LAMELLA_SUITE", "bookworm")
USER = "newcomer"
HOME = f"/home/{USER}"
AUTHORITIES = "etc/ssl/certs/ca-certificates.crt"
# How this host reaches apt's mirror and pip's index. The container shares its network.
NETWORK_FILES = ("etc/hosts", "etc/resolv.conf")
NETWORK_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")


def apt_mirror():
    return tool("bash", "-c", "source scripts/common.sh; apt_mirror", cwd=REPO).strip()


def base_archive():
    archive = BUILD / f"fresh-{SUITE}.tar"
    if not archive.exists():
        mirror = apt_mirror()
        partial = archive.with_suffix(".partial.tar")
        options = ["--variant=minbase", "--include=systemd,dbus,sudo"]
        tool("mmdebstrap", *options, SUITE, partial, f"deb {mirror} {SUITE} main")
        partial.rename(archive)
    return archive


def unpack(tree):
    tree.mkdir()
    tool("tar", "xf", base_archive(), "--numeric-owner", "-C", tree)
    for name in NETWORK_FILES:
        shutil.copy(f"/{name}", tree / name)
    shutil.copy(f"/{AUTHORITIES}", tree / "etc/host-authorities.crt")
    (tree / "etc/pip.conf").write_text("[global]\ncert = /etc/host-authorities.crt\n")
    (tree / "etc/apt/apt.conf.d/yes").write_text("APT::Get::Assume-Yes true;\n")
    (tree / "etc/sudoers.d" / USER).write_text(f"{USER} ALL=(ALL) NOPASSWD: ALL\n")
    # Services get their environment from systemd, and commands under sudo from PAM.
    (tree / "etc/environment").write_text("AWS_EC2_METADATA_DISABLED=true\n")
    with (tree / "etc/systemd/system.conf").open("a") as settings:
        settings.write("DefaultEnvironment=AWS_EC2_METADATA_DISABLED=true\n")
    (tree / "etc/hostname").write_text("localhost\n")
    tool("chroot", tree, "useradd", "--create-home", USER)


class System:
    def __init__(self, tree, leader, variables):
        self.tree = tree
        self.leader = leader
        self.variables = {
            name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ
        }
        self.variables |= variables | NO_METADATA | {"PATH": "/usr/local/bin:/usr/bin:/usr/sbin"}

    def enter(self, user):
        """The words before a command that runs in the system, as from a login."""
        home = "/root" if user == "root" else HOME
        variables = [f"{name}={value}" for name, value in (self.variables | {"HOME": home}).items()]
        identity = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        inside = ["env", "-i", f"--chdir={home}", *variables, *identity]
        return ["nsenter", "--all", "--target", str(self.leader), *inside]

    def __call__(self, script, user="root"):
        """Must succeed. Returns its output."""
        return tool(*self.enter(user), "bash", "-euc", script, stdin=subprocess.DEVNULL).strip()

    def follow(self, blocks, stand_ins=None, user=USER, timeout=3600):
        manual.run(blocks, stand_ins, self.enter(user), timeout=timeout)

    def is_up(self):
        command = [*self.enter("root"), "systemctl", "is-system-running"]
        return subprocess.run(command, capture_output=True).stdout in (b"running\n", b"degraded\n")


def init_of(container):
    assert container.poll() is None, "systemd-nspawn has ended"
    for pid in Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text().split():
        if Path(f"/proc/{pid}/comm").read_text() == "systemd\n":
            return int(pid)
    return None


@contextmanager
def own_cgroup(name):
    """Yields the start of systemd-nspawn's command. A host's systemd would give it the cgroup."""
    if Path("/run/systemd/system").exists():
        yield ["systemd-nspawn"]
        return
    top = Path("/sys/fs/cgroup")
    hierarchies = [top, top / "unified", top / "systemd"]
    groups = [path / name for path in hierarchies if (path / "cgroup.procs").exists()]
    for group in groups:
        group.mkdir()
    joins = "".join(f"echo $$ >{group}/cgroup.procs; " for group in groups)
    try:
        yield ["sh", "-ec", joins + 'exec "$@"', "sh", "systemd-nspawn", "--keep-unit"]
    finally:
        for group in groups:
            for directory, _, _ in os.walk(group, topdown=False):
                os.rmdir(directory)


@contextmanager
def booted(tree, shared, variables):
    """The directory `shared` is seen at the same path, read-only."""
    unpack(tree)
    name = f"lamella-{tree.name}-{os.getpid()}"
    options = ["--boot", "--directory", tree, "--machine", name, "--console=passive", "--quiet"]
    options += ["--register=no", "--link-journal=no", "--resolv-conf=off"]
    options += [f"--bind-ro={shared}", "systemd.show_status=no"]
    with (
        own_cgroup(name) as nspawn,
        subprocess.Popen([*nspawn, *options], stdin=subprocess.DEVNULL) as container,
    ):
        try:
            system = System(tree, wait_until(lambda: init_of(container), 120), variables)
            wait_until(system.is_up, 120)
            # As udev makes it on a real system, whatever this host's is.
            system("rm -f /dev/fuse; mknod --mode=666 /dev/fuse c 10 229")
            system("apt-get update")
            yield system
        finally:
            container.terminate()
