"""A QEMU process, started as the user. It imports little, so that a boot can begin early."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from pathlib import Path

from osvhpc.core.descriptors import memory_file
from osvhpc.core.files import Identity
from osvhpc.core.processes import JOB_SIGNALS, die_with_parent
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import capabilities, confinement, qemu, ram_file
from osvhpc.vm.proxy_memory import ProxyMemory
from osvhpc.vm.rings import Rings
from osvhpc.vm.spec import MachineSpec

QEMU_LOG = "qemu.log"


def _identities(spec: MachineSpec) -> list[Identity | None]:
    """Those of the files that QEMU opens as it starts. A missing file has none."""
    boot = (spec.boot.kernel, spec.boot.initramfs) if spec.boot else ()
    paths = filter(None, (spec.qemu, *boot, *(disk.path for disk in spec.disks)))
    return [Identity.of(path) if os.path.exists(path) else None for path in paths]


class Process:
    """Its logs are in FOLDER, which must be private. It never outlives its parent.

    Normally it boots the guest. Given the SECRET and the serial ports' ENDS of an existing guest,
    it waits for that guest's state instead, and reads nothing from the ports until it runs. Given
    BOOTED, it loads that saved state, and Machine.attach resumes it. With OWN_SESSION, the
    terminal's signals do not reach it. PROXY_MEMORY is that of the guest's last QEMU."""

    def __init__(
        self,
        spec: MachineSpec,
        folder: Path,
        secret: str | None = None,
        ends: dict[int, socket.socket] | None = None,
        *,
        own_session: bool = False,
        booted: Path | None = None,
        proxy_memory: ProxyMemory | None = None,
    ) -> None:
        self.spec, self.folder, self.secret = spec, folder, secret or os.urandom(24).hex()
        self.booted = booted
        self._inputs = _identities(spec)
        folder.mkdir(0o700, exist_ok=True)
        self.monitor, its_monitor = socket.socketpair()
        self.lan, its_lan = socket.socketpair()
        self.ends = dict(ends or {})
        """QEMU's end of the connection behind each serial port."""
        if REST_PORT not in self.ends:
            self.rest_connection, self.ends[REST_PORT] = socket.socketpair()
        self.proxy_memory = proxy_memory or ProxyMemory(spec)
        self.rings = Rings(spec.vcpus) if spec.rings else None
        self.children: list[subprocess.Popen[bytes]] = []
        node = spec.shared_memory
        with (
            its_monitor,
            its_lan,
            self.rings.qemus_end if self.rings else contextlib.nullcontext(),
            open(memory_file("secret"), "wb", buffering=0) as hidden,
            (folder / QEMU_LOG).open("wb") as log,
            open(node[0], "r+b") if node else contextlib.nullcontext() as node_memory,
            booted.open("rb") if booted else contextlib.nullcontext() as state,
        ):
            hidden.write(self.secret.encode())
            for index, share in enumerate(spec.shares):
                if share.by == "virtiofs":
                    from osvhpc.vm import virtiofs

                    socket_path = folder / qemu.share_socket(index)
                    self.children.append(virtiofs.start(share.folder, socket_path, log))
            ports = {port: end.fileno() for port, end in self.ends.items()}
            given = qemu.Given(hidden.fileno(), its_monitor.fileno(), ports, its_lan.fileno())
            passed = [given.secret, given.monitor, given.lan, *ports.values()]
            shared = self.proxy_memory
            given = given._replace(bounce_buffer=shared.bounce_buffer, ram=shared.ram)
            passed += shared.descriptors
            if self.rings:
                memory, doorbell = self.rings.memory.fileno(), self.rings.qemus_end.fileno()
                given = given._replace(rings=memory, doorbell=doorbell)
                passed += [memory, doorbell]
            if node and node_memory:  # a confined QEMU could not reach it through the agent's /proc
                passed.append(fd := node_memory.fileno())
                spec = spec._replace(shared_memory=(f"/proc/self/fd/{fd}", node[1]))
            incoming = ["-S", "-incoming", "defer"] if secret else []
            if state:
                ram_file.load(state.fileno(), shared.ram)
                by_name = capabilities.of(spec.qemu).migrates_to_files
                scheme = "file:/proc/self/fd/" if by_name else "fd:"
                incoming = ["-S", "-incoming", f"{scheme}{state.fileno()}"]
                passed.append(state.fileno())
            self.qemu = subprocess.Popen(
                [*confinement.command(spec, booted), *qemu.arguments(spec, given), *incoming],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=passed,
                start_new_session=own_session,
                preexec_fn=die_with_parent(blocked=JOB_SIGNALS),
            )
        self.children.append(self.qemu)

    def is_current(self) -> bool:
        """Whether QEMU still runs, and none of the files that it opened has been replaced."""
        return self.qemu.poll() is None and self._inputs == _identities(self.spec)

    def peak_memory(self) -> int:
        """The most host memory that QEMU has held, in bytes; 0 once it has ended."""
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{self.qemu.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
        return 0

    def exit_reason(self) -> str:
        """If QEMU is ending, what it gave as the reason."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.qemu.wait(1)
            said = (self.folder / QEMU_LOG).read_text(errors="replace").splitlines()
            reasons = [line.partition(": ")[2] for line in said if ": warning:" not in line]
            return "; ".join(reasons[-2:]) or "it ended"
        return ""

    def kill(self) -> None:
        for child in reversed(self.children):
            child.kill()
            child.wait()
        self.proxy_memory.empty()
