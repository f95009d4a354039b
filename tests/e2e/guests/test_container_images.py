"""A container image finds in a guest what Docker gives it, and can run containers itself."""

import json
import os
import re
import shutil

import pytest
from driver import MIB, tool
from guests import busybox_tree, check_file_system, detach_words, run_words, shell

pytestmark = pytest.mark.guest

CONTAINER = {
    "ociVersion": "1.0.2",
    "root": {"path": "top"},
    "hostname": "inner",
    "process": {
        "cwd": "/",
        "env": ["PATH=/bin"],
        "args": ["sh", "-c", "touch /new; echo $$ $(hostname) $(cat /sys/fs/cgroup/pids.max)"],
    },
    "mounts": [
        {"destination": "/proc", "type": "proc", "source": "proc"},
        {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup"},
    ],
    "linux": {
        "namespaces": [
            {"type": one} for one in ["pid", "network", "ipc", "uts", "mount", "cgroup"]
        ],
        "resources": {"pids": {"limit": 77}},
    },
}


def add_program(tree, name, path):
    """Copies one of the host's programs, with its libraries."""
    program = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    libraries = {one[1:]: one for one in re.findall(r"/\S+", tool("ldd", program))}
    for inside, source in (libraries | {path: program}).items():
        (tree / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tree / inside)


def test_a_bare_image_gets_dockers_defaults_and_shows_no_change(lamella):
    tree = busybox_tree(lamella.work / "tree")
    (tree / "run/service").mkdir(parents=True)
    (tree / "run/service/state").write_text("kept\n")
    (tree / "run/service").chmod(0o2775)
    (tree / "run/link").symlink_to("service")
    lamella("import", tree, "image", "--size", "64M")
    lamella("fork", "image", "disk")
    lamella("create", "data", "--size", "8M", "--mkfs")
    lamella(*detach_words("disk", "--hostname", "box.example", "-v", "data:/srv/data"))
    script = """for name in localhost ip6-localhost box box.example; do
            ping -c1 -W9 $name >/dev/null; done
        echo $(hostname) $HOSTNAME $(cat /etc/hostname) $(ulimit -Sn) $(ulimit -Hn)
        echo $(stat -c %a /run/service /dev/fuse) $(cat /run/link/state)
        echo $(cd /proc/sys/net/ipv4; cat ip_unprivileged_port_start ping_group_range)
        echo $(awk '$2 ~ /mqueue|cgroup|shm/ {print $3}' /proc/mounts | sort)"""
    assert shell(lamella, "disk", script).splitlines() == [
        "box.example box.example box.example 1048576 1048576",
        "2775 666 kept",
        "0 0 2147483647",
        "cgroup2 mqueue tmpfs",
    ]

    def changes():
        return [one["path"] for one in lamella("diff", "image", "disk", "--files")["changes"]]

    assert changes() == []
    lamella("export", "disk", "running.tar")
    members = tool("tar", "tf", lamella.work / "running.tar").split()
    assert {one.split("/")[0] for one in members} == {".", "bin", "run", "lost+found"}
    shell(lamella, "disk", "touch /etc/mine")
    assert changes() == ["/etc", "/etc/mine"]

    # A file from the host replaces the one in memory, and stays.
    (lamella.work / "hostname").write_text("lamella\n")
    lamella("cp", "hostname", "disk:/etc/hostname")
    assert changes() == ["/etc", "/etc/hostname", "/etc/mine"]

    # The next guest removes the mount points that a power cut has left.
    lamella("stop", "--force", "disk")
    done = lamella.run(
        *run_words(
            "disk", "rm /etc/mine /etc/hostname; hostname", "--memory=128M", "-vdata:/srv/data"
        )
    )
    assert (done.stdout, done.stderr) == ("lamella\n", "")
    listing = tool("debugfs", "-R", "ls -p /", check_file_system(lamella, "disk"))
    assert {line.split("/")[5] for line in listing.split()} == {
        ".",
        "..",
        "bin",
        "etc",
        "run",
        "lost+found",
    }
    assert "hosts" not in tool("debugfs", "-R", "ls /etc", check_file_system(lamella, "disk"))
    assert "not a host name" in lamella.run("run", "disk", "--hostname", "a b").stderr


def test_runc_starts_a_container_on_overlayfs(lamella):
    tree = busybox_tree(lamella.work / "tree")
    busybox_tree(tree / "bundle/low")
    (tree / "bundle/config.json").write_text(json.dumps(CONTAINER))
    add_program(tree, "runc", "usr/bin/runc")
    add_program(tree, "kmod", "sbin/modprobe")
    (tree / "etc").mkdir()
    (tree / "etc/hosts").write_text("127.0.0.9 own")
    (tree / "run").mkdir()
    (tree / "run/large").write_bytes(b"x" * 9 * MIB)
    # Only a module can mount an ext4 with quotas.
    image = lamella.work / "root.img"
    tool(
        "mke2fs", "-q", "-t", "ext4", "-b", "4096", "-O", "quota,project", "-d", tree, image, "96M"
    )
    tool("sh", "-c", 'e2fsck -fy "$0" || e2fsck -fn "$0"', image)
    lamella("import", image, "image")
    script = """cd /bundle; mkdir up work top
        mount -t overlay overlay -o lowerdir=low,upperdir=up,workdir=work top
        runc run one; ls up/new
        ip link add br0 type bridge; ip link add type veth; : </dev/fuse; : </dev/net/tun
        /sbin/modprobe -a br_netfilter ipt_MASQUERADE ext4
        grep -c -E '^(br_netfilter|xt_MASQUERADE|tun) ' /proc/modules
        for name in own localhost; do ping -c1 -W9 $name >/dev/null; done; wc -c </run/large"""
    done = lamella.run(*run_words("image", script, "--memory=256M"))
    assert (done.stderr, done.stdout) == ("", f"1 inner 77\nup/new\n3\n{9 * MIB}\n")
