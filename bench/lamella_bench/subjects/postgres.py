"""PostgreSQL 15 in a guest: its image, and the scripts that drive it."""

import shlex
from pathlib import Path

from ..settings import GIB, MIB
from ..system import need, run
from ..workspace import Workspace, once
from .containers import SCRIPTS, debian_tree
from .file_systems import make_ext4
from .guest import qemu_guest, scale_down
from .qemu import Config, blank_qemu_disk

CLIENTS = 8
FULL_SCALE = 100
# Of tables, indexes and log, with room to spare.
BYTES_PER_SCALE = 64 * MIB
ENVIRONMENT = (
    "PATH=/usr/lib/postgresql/15/bin:/usr/bin PGHOST=/tmp PGUSER=postgres PGDATA=/srv/postgres/data"
)
OWNER = "setpriv --reuid postgres --regid postgres --clear-groups"
# /tmp is in the guest's memory, so pgbench's own logs cost the disk nothing.
MOUNT = (
    "mkdir -p /disk/dev; mount --rbind /dev /disk/dev; "
    "mount -t proc proc /disk/proc; mount -t tmpfs tmp /disk/tmp"
)


def inside(script: str) -> str:
    """Without its path, busybox would run its own shell."""
    return f"{ENVIRONMENT} /bin/chroot /disk /bin/sh -ec {shlex.quote(script)}"


def pgbench(seconds: int, *options: str) -> str:
    return inside(f"pgbench -n -M prepared -c {CLIENTS} -T {seconds} {' '.join(options)} 2>&1")


def query(sql: str) -> str:
    return inside(f"psql -XqAt -v ON_ERROR_STOP=1 -c {shlex.quote(sql)}")


START = inside(
    f"rm -f $PGDATA/postmaster.pid; {OWNER} pg_ctl -s -t 3600 -l /tmp/log start"
    " || { cat /tmp/log; exit 1; }"
)


def guest_memory(space: Workspace) -> int:
    """Less than the database, for as long as a guest can run in that."""
    return max(GIB // scale_down(space), 144 * MIB)


def _setup_scripts(space: Workspace, scale: int) -> list[str]:
    settings = {
        "fsync": "on",
        "synchronous_commit": "on",
        "shared_buffers": f"{guest_memory(space) // 8 // MIB}MB",
        "jit": "off",
        "listen_addresses": "",
        "unix_socket_directories": "/tmp",
    }
    lines = shlex.join(f"{name} = '{value}'" for name, value in settings.items())
    return [
        MOUNT,
        inside(f"chown postgres /srv/postgres; {OWNER} initdb --no-sync --locale C --auth trust"),
        inside(f"printf '%s\\n' {lines} >>$PGDATA/postgresql.conf"),
        START,
        inside(f"pgbench -i -q -s {scale} 2>&1; {OWNER} pg_ctl -s -t 3600 stop"),
        "mount -o remount,ro /disk",
    ]


@once
def database_image(space: Workspace) -> Path:
    """A raw image with pgbench's tables, cleanly shut down. Every row starts from this one."""
    tree = space.build / "postgres-tree"
    if not tree.is_dir():
        need("apt-get", "Debian 12, for its PostgreSQL")
        run(SCRIPTS / "postgres-tree.sh", debian_tree(space), tree)
    scale = FULL_SCALE // scale_down(space)
    with blank_qemu_disk(space, Config("raw", "threads")) as disk:
        disk.create(0)
        make_ext4(disk.top_file, 4 * GIB + scale * BYTES_PER_SCALE, tree)
        disk.start()
        with qemu_guest(space, disk.socket, GIB) as guest:
            for script in _setup_scripts(space, scale):
                guest.do(script)
        disk.stop()
        return disk.top_file.rename(space.lasting_directory() / "postgres.raw")
