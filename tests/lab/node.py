"""The lab node: an emulated machine whose Linux has a real /dev/kvm.

QEMU's emulator has AMD's virtualization extensions, so kvm_amd loads in it. The node sees the
host's files and runs the host's programs. What it writes is lost, except in shared folders. It has
no network.
"""

import base64
import compileall
import contextlib
import io
import json
import os
import re
import resource
import shlex
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from osvhpc.composer.boot import linux_boot
from osvhpc.composer.formats import cpio
from osvhpc.core import places
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import is_within
from osvhpc.core.processes import die_with_parent
from osvhpc.vm import accel, qemu
from tests.lab import parts

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
FEATURES = {
    "numa": "Two NUMA nodes.",
    "huge_pages": "512 MiB of huge pages, with /dev/hugepages.",
    "cgroups": "cgroup v2, with /sys/fs/cgroup/lab delegated to the user.",
    "vhost_net": "/dev/vhost-net and /dev/net/tun.",
    "iommu": "An IOMMU, and a spare PCI device that is bound to vfio-pci.",
}
USER = (os.getuid(), os.getgid()) if os.getuid() else (4242, 4242)
"""Whom commands run as. For root it is an ordinary user, who is given root's own folders."""
_HOME = Path.home()
_USERS_OWN = (_HOME, CHECKOUT, sys.prefix, places.store(), places.cache())
_MODULES = ("virtio_pci", "virtio_console", "virtiofs", "overlay", "kvm_amd", "dummy")
_MORE_MODULES = {"vhost_net": ("tun", "vhost_net"), "iommu": ("vfio_iommu_type1", "vfio_pci")}
_NODES_OWN = ("/dev", "/proc", "/run", "/sys")
# Nested guests make the emulator walk two page tables, so a fifth level in each costs dearly.
# Kernels copy with `rep movsb` where the CPU claims to be fast at it, which an emulator is not.
_CPU = "max,-la57,-erms,-fsrm"
_BOOT_SECONDS = 300
_PACKAGES = ("osvhpc", "osvhpc/composer", "osvhpc/packages", "mpirun_shim", "plm_osvrest")
SLOWNESS = 20
"""About how many times longer things take in the node."""


@dataclass(frozen=True)
class Spec:
    features: frozenset[str] = frozenset()
    cpu: str = ""
    """Flags for QEMU's -cpu."""
    vcpus: int = 1
    gib: int = 8
    modules: tuple[str, ...] = ()
    own: tuple[Path, ...] = ()
    """Folders that the user may write in, beside the home, store, cache and checkout."""
    shares: tuple[Path, ...] = ()
    """Folders whose changes are seen at once on both sides. They are slow."""


def host_has_kvm():
    return not accel.kvm_problem(qemu.find_qemu(settings.load().qemu))


def environment():
    """The caller's, with KVM chosen and time limits that suit the node."""
    return {
        name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
    } | {
        "OSVHPC_ACCEL": "kvm",
        "OSVHPC_BOOT_TIMEOUT": str(30 * SLOWNESS),
        "OSVHPC_TEST_ACCEL": "kvm",
        "OSVHPC_TEST_SLOWNESS": str(SLOWNESS),
        "PYTEST_TIMEOUT": str(300 * SLOWNESS),
    }


def _outermost(folders):
    paths = {os.path.realpath(folder) for folder in folders if os.path.isdir(folder)} - {"/"}
    return sorted(path for path in paths if not is_within(path, paths - {path}))


def _initramfs(spec):
    own, shares = _outermost([*_USERS_OWN, *spec.own]), _outermost(spec.shares)
    for folder in (*own, *shares):
        if is_within(folder, _NODES_OWN):
            raise UsageError(f"the lab node cannot see {folder}", "work in another folder")
    arguments = {"user": USER, "home": str(_HOME), "features": sorted(spec.features)}
    lines = [
        *(["own", folder] for folder in own),
        *(["share", folder] for folder in shares),
        ["set", "--", sys.executable, "-IS", str(HERE / "inside.py"), json.dumps(arguments)],
    ]
    files = {
        "/init": (HERE / "init.sh").read_bytes(),
        "/settings": os.fsencode("\n".join(map(shlex.join, lines))),
        "/busybox": (parts.ROOT / "usr/bin/busybox").read_bytes(),
    }
    more = [name for feature in spec.features for name in _MORE_MODULES.get(feature, ())]
    wanted = [*_MODULES, *more, *(name.replace("-", "_") for name in spec.modules)]
    archive = io.BytesIO()
    cpio.write(files | linux_boot.modules(parts.kernel(), wanted, ["**"]), archive)
    return archive.getvalue()


def _hardware(spec):
    nodes = 2 if "numa" in spec.features else 1
    vcpus = -(-spec.vcpus // nodes) * nodes
    yield from ("-accel", "tcg,tb-size=1024", "-cpu", ",".join(filter(None, [_CPU, spec.cpu])))
    yield from ("-machine", "q35,smm=off,usb=off,sata=off,smbus=off,vmport=off")
    yield from ("-smp", f"{vcpus},sockets={nodes}", "-m", f"{spec.gib}G")
    for node in range(nodes):  # the file servers map the node's memory
        size, first = spec.gib * 1024 // nodes, node * vcpus // nodes
        cpus = f"{first}-{first + vcpus // nodes - 1}"
        yield from ("-object", f"memory-backend-memfd,id=ram{node},size={size}M,share=on")
        yield from ("-numa", f"node,memdev=ram{node},cpus={cpus}")
    if "iommu" in spec.features:
        yield from ("-device", "intel-iommu,intremap=on,caching-mode=on", "-device", "edu")


def _tsc_khz():
    """The host's, which the emulator passes on. Linux derives its BogoMIPS from it."""
    found = re.search(r"^bogomips\s*: (\S+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return round(float(found[1]) * 500)


def _command_line(spec):
    words = ["console=ttyS0", "quiet", "panic=-1", "reboot=t", "mitigations=off", "nokaslr"]
    words += ["audit=0", "lsm=capability", "no_timer_check", "tsc=reliable"]
    words += [f"tsc_early_khz={_tsc_khz()}"]  # on a busy host, the node's own measurement can fail
    words += ["cryptomgr.notests", "nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1"]
    # The emulator does not see a file server write to a page, and would run the code that was in
    # it before. It does see the kernel clear the page.
    words += ["init_on_alloc=1"]
    # KVM would spin for a while before it lets a halted vCPU sleep, on the node's only CPU.
    words += ["kvm.halt_poll_ns=0"]
    words += ["hugepages=256"] if "huge_pages" in spec.features else []
    words += ["intel_iommu=on"] if "iommu" in spec.features else []
    return " ".join(words)


def _raise_file_limit():
    """A file server holds a descriptor for every file that the node has in its cache."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Lab:
    """A running lab node, as a context manager. One boot serves any number of commands."""

    def __init__(self, spec):
        self.spec, self._stack = spec, contextlib.ExitStack()

    def __enter__(self):
        parts.build()
        for name in _PACKAGES:  # out here it takes a twentieth of the time
            compileall.compile_dir(CHECKOUT / name, quiet=2)
        with self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._boot()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, command, prepare=lambda: None, **options):
        arm = die_with_parent()
        with (self._folder / "log").open("ab") as log:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: (arm(), prepare()),
                **options,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _serve(self, tag, *options):
        """Starts a file server, and gives QEMU's arguments for it."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._folder / tag))
            listener.listen()
            command = [
                *parts.program("usr/libexec/virtiofsd"),
                *(f"--fd={listener.fileno()}", "--shared-dir=/", "--sandbox=none"),
                *("--no-announce-submounts", "--inode-file-handles=never", "--log-level=error"),
                *("--rlimit-nofile=0", *options),
            ]
            self._start(command, _raise_file_limit, pass_fds=[listener.fileno()])
        device = f"vhost-user-fs-pci,chardev={tag},tag={tag}"
        return ["-chardev", f"socket,id={tag},path={tag}", "-device", device]

    def _boot(self):
        (self._folder / "initramfs").write_bytes(_initramfs(self.spec))
        as_user = [
            f"--translate-uid=map:{USER[0]}:{os.getuid()}:1",
            f"--translate-gid=map:{USER[1]}:{os.getgid()}:1",
        ]
        cached = ("--readonly", "--cache=always")
        shares = [*self._serve("system", *cached), *self._serve("own", *cached, *as_user)]
        if self.spec.shares:
            shares += self._serve("live", "--cache=never", "--allow-mmap", *as_user)
        ours, theirs = socket.socketpair()
        self._stack.enter_context(ours)
        self._port = self._stack.enter_context(ours.makefile("rwb"))
        command = [
            *parts.qemu(),
            *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
            *_hardware(self.spec),
            *shares,
            *("-kernel", parts.ROOT / "vmlinux", "-initrd", "initramfs"),
            *("-append", _command_line(self.spec)),
            *("-chardev", "file,id=console,path=log,append=on", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=port,fd={theirs.fileno()}"),
            *("-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=port"),
        ]
        with theirs:
            self._start(command, pass_fds=[theirs.fileno()], env={})
        ours.settimeout(_BOOT_SECONDS)
        self._reply()
        ours.settimeout(None)

    def _reply(self):
        with contextlib.suppress(TimeoutError, ConnectionError):
            if line := self._port.readline():
                return json.loads(line)
        log = (self._folder / "log").read_text(errors="replace")
        raise OsvhpcError(f"the lab node has stopped:\n{log[-4000:].rstrip()}")

    def call(self, words, stdout, stderr, *, cwd, env, root=False, timeout=None):
        """Runs a command with no input, writes its output to two binary files as it comes, and
        gives its status. After TIMEOUT seconds the command is killed."""
        name = "root" if root else "lab"
        request = {
            "words": list(map(str, words)),
            "cwd": str(cwd),
            "env": {**env, "TMPDIR": "/run/tmp", "USER": name, "LOGNAME": name},
            "root": root,
            "timeout": timeout,
        }
        self._port.write(json.dumps(request).encode() + b"\n")
        self._port.flush()
        while "status" not in (reply := self._reply()):
            ((name, data),) = reply.items()
            stream = stdout if name == "stdout" else stderr
            stream.write(base64.b64decode(data))
            stream.flush()
        return reply["status"]

    def set_up(self, script):
        """Runs a shell script as root, as the node's administrator would."""
        path = {"PATH": f"{os.defpath}:/usr/sbin"}
        done = self.run(["sh", "-ec", script], cwd="/", env=path, root=True)
        if done.returncode:
            raise OsvhpcError(f"the lab node cannot be set up:\n{done.stderr.decode().rstrip()}")

    def run(self, words, **options):
        stdout, stderr = io.BytesIO(), io.BytesIO()
        status = self.call(words, stdout, stderr, **options)
        return subprocess.CompletedProcess(words, status, stdout.getvalue(), stderr.getvalue())
