"""One small guest for every subject: Lamella's default kernel, and a shell on the serial port."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..settings import MIB
from ..system import BenchError, UnavailableError, child, failure_of, need, run
from ..workspace import Workspace, once
from .containers import static_busybox
from .lamella import lamella_root

EMULATED_SCALE_DOWN = 10
MODULES = ("virtio_ring", "virtio", "virtio_mmio", "virtio_blk")
BOOT_LINE = "console=ttyS0 loglevel=1 panic=-1 no_timer_check cryptomgr.notests"
STATUS = "status of the command: "
INIT = f"""#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /dev /proc /tmp /disk
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
for module in /modules/*; do insmod $module; done
until [ -e /dev/vda ]; do sleep 0.01; done
stty -echo
mount -t ext4 -o noinit_itable /dev/vda /disk
echo "{STATUS}$?"
while read -r line; do sh -ec "$line" </dev/null; echo "{STATUS}$?"; done
"""


@dataclass(frozen=True)
class Platform:
    kernel: Path
    initramfs: Path
    kvm: bool
    firecracker: bool


def _doctor(space: Workspace) -> dict[str, str]:
    """The details of the checks that pass."""
    with lamella_root(space) as root:
        command = [str(root.program), "--root", str(root.path), "doctor", "--json"]
        # It exits with 1 if anything at all is missing.
        answer = subprocess.run(command, capture_output=True, check=False).stdout
    return {check["name"]: check["detail"] for check in json.loads(answer)["checks"] if check["ok"]}


def _fetch_kernel(space: Workspace) -> None:
    """The first `run` does that, before it finds that a blank disk does not boot."""
    with lamella_root(space) as root, suppress(BenchError):
        root.do("create", "blank", "--size", "1G")
        root.do("run", "blank", "--net", "none", "--", "true")


def _make_initramfs(tree: Path, kernel: Path) -> Path:
    for name in ("bin", "modules"):
        (tree / name).mkdir(parents=True)
    shutil.copy(static_busybox(), tree / "bin")
    for place, name in enumerate(MODULES):
        for module in kernel.parents[1].rglob(f"{name}.ko"):
            shutil.copy(module, tree / "modules" / f"{place}.ko")
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    archive = tree.with_suffix(".cpio")
    run("sh", "-c", 'cd "$1" && find . | bin/busybox cpio -o -H newc >"$2"', "sh", tree, archive)
    return archive


@once
def platform(space: Workspace) -> Platform:
    need("qemu-system-x86_64", "qemu-system-x86")
    found = _doctor(space)
    if not os.path.isfile(found.get("kernel", "")):
        _fetch_kernel(space)
        found = _doctor(space)
    kernel = Path(found.get("kernel", ""))
    if not kernel.is_file():
        raise UnavailableError("needs the kernel of `lamella run`; see `lamella doctor`")
    initramfs = _make_initramfs(space.lasting_directory() / "initramfs", kernel)
    return Platform(kernel, initramfs, "kvm" in found, "firecracker" in found)


def scale_down(space: Workspace) -> int:
    """What the published experiments' sizes and times are divided by."""
    return space.settings.scale_down or (1 if platform(space).kvm else EMULATED_SCALE_DOWN)


def describe_scale(space: Workspace) -> str:
    size = "full size" if scale_down(space) == 1 else f"scaled down {scale_down(space)} times"
    return f"{'KVM' if platform(space).kvm else 'emulated CPU'}, {size}"


class Guest:
    """Its disk is mounted on /disk. A script is one line for busybox's shell."""

    def __init__(self, vmm: "subprocess.Popen[str]") -> None:
        self._vmm = vmm
        self._booting = True

    def await_boot(self) -> None:
        """Left to the first script, so that several guests can boot at once."""
        if self._booting:
            self._booting = False
            self.finish()

    def begin(self, script: str) -> None:
        self.await_boot()
        print(script, file=self._vmm.stdin, flush=True)

    def finish(self) -> str:
        """Waits for the script, and returns what it printed."""
        output = ""
        for line in self._vmm.stdout or ():
            text, ended, status = line.partition(STATUS)
            output += text
            if ended and int(status) != 0:
                raise BenchError(f"in the guest: {' '.join(output[-1000:].split())}")
            if ended:
                return output.strip()
        raise BenchError(f"the guest ended: {failure_of(self._vmm)} {output[-1000:]}")

    def do(self, script: str) -> str:
        self.begin(script)
        return self.finish()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._vmm.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._vmm.send_signal(signal.SIGCONT)


@contextmanager
def _started(*command: str | Path) -> Iterator[Guest]:
    with child(*command) as vmm:
        try:
            yield Guest(vmm)
        finally:
            vmm.kill()


def _emulated_clock() -> str:
    """The guest reads the host's cycle counter, and on a busy host fails to find its rate."""
    found = re.search(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
    return f"tsc=reliable tsc_early_khz={float(found[1]) * 500:.0f}" if found else ""


@contextmanager
def qemu_guest(space: Workspace, socket: Path, memory: int) -> Iterator[Guest]:
    """On a vhost-user socket. The end of the block cuts its power."""
    host = platform(space)
    cpu = "-accel kvm -cpu host -smp 2" if host.kvm else "-accel tcg -cpu max -smp 1"
    machine = f"""{cpu} -m {memory // MIB} -nodefaults -no-reboot -display none -serial stdio
        -object memory-backend-memfd,id=ram,size={memory // MIB}M,share=on
        -machine microvm,memory-backend=ram,rtc=on -global virtio-mmio.force-legacy=false
        -device vhost-user-blk,chardev=disk,num-queues=1"""
    line = f"{BOOT_LINE} reboot=t {'' if host.kvm else _emulated_clock()}"
    files = ["-kernel", str(host.kernel), "-initrd", str(host.initramfs), "-append", line]
    files += ["-chardev", f"socket,id=disk,path={socket}"]
    with _started("qemu-system-x86_64", *machine.split(), *files) as guest:
        yield guest


@once
def _vmlinux(space: Workspace) -> Path:
    """Firecracker takes no bzImage. The offsets are those of Linux's x86 boot protocol."""
    image = platform(space).kernel.read_bytes()
    offset, length = struct.unpack_from("<II", image, 0x248)
    packed = space.lasting_directory() / "vmlinux.lz4"
    packed.write_bytes(image[(image[0x1F1] + 1) * 512 + offset :][: length - 4])
    run(need("lz4", "lz4"), "-d", packed, packed.with_suffix(""))
    return packed.with_suffix("")


def need_firecracker(space: Workspace) -> Path:
    if not (platform(space).kvm and platform(space).firecracker):
        raise UnavailableError("needs Firecracker and working KVM")
    return need(os.environ.get("FIRECRACKER", "firecracker"), "firecracker on PATH")


@contextmanager
def firecracker_guest(space: Workspace, drive: Mapping[str, str], memory: int) -> Iterator[Guest]:
    program = need_firecracker(space)
    settings = {
        "boot-source": {
            "kernel_image_path": str(_vmlinux(space)),
            "initrd_path": str(platform(space).initramfs),
            "boot_args": f"{BOOT_LINE} reboot=k i8042.noaux i8042.nokbd",
        },
        "machine-config": {"vcpu_count": 2, "mem_size_mib": memory // MIB},
        # Its default cache_type ignores flushes.
        "drives": [
            {"drive_id": "disk", "is_root_device": False, "cache_type": "Writeback", **drive}
        ],
    }
    with space.directory() as directory:
        file = directory / "settings.json"
        file.write_text(json.dumps(settings))
        with _started(program, "--no-api", "--level", "Error", "--config-file", file) as guest:
            yield guest
