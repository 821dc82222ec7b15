"""A QEMU process, started as the user. It imports little, so that a boot can begin early."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
from pathlib import Path

from osvhpc.core.descriptors import memory_file
from osvhpc.core.processes import die_with_parent
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import capabilities, qemu
from osvhpc.vm.spec import MachineSpec

QEMU_LOG = "qemu.log"


class Process:
    """Its logs are in FOLDER, which must be private. It never outlives its parent.

    It boots, unless it is given the SECRET and the port ENDS of a guest whose state it is to take.
    A QEMU that is not running reads nothing from those. APART keeps a terminal's signals away.
    BOOTED is a state to load instead of booting, which Machine.attach sets going."""

    def __init__(
        self,
        spec: MachineSpec,
        folder: Path,
        secret: str | None = None,
        ends: dict[int, socket.socket] | None = None,
        *,
        apart: bool = False,
        booted: Path | None = None,
    ) -> None:
        self.spec, self.folder, self.secret = spec, folder, secret or os.urandom(24).hex()
        self.booted = booted
        folder.mkdir(0o700, exist_ok=True)
        self.monitor, its_monitor = socket.socketpair()
        self.lan, its_lan = socket.socketpair()
        self.ends = dict(ends or {})
        """QEMU's end of the line behind each serial port."""
        if REST_PORT not in self.ends:
            self.rest_connection, self.ends[REST_PORT] = socket.socketpair()
        self.window = open(memory_file("window"), "wb", buffering=0) if spec.window else None  # noqa: SIM115
        self.children: list[subprocess.Popen[bytes]] = []
        with (
            its_monitor,
            its_lan,
            open(memory_file("secret"), "wb", buffering=0) as hidden,
            (folder / QEMU_LOG).open("wb") as log,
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
            if self.window:
                self.window.truncate(spec.window)
                given = given._replace(window=self.window.fileno())
                passed.append(given.window)
            incoming = ["-S", "-incoming", "defer"] if secret else []
            if state:
                by_name = capabilities.of(spec.qemu).migrates_to_files
                scheme = "file:/proc/self/fd/" if by_name else "fd:"
                incoming = ["-incoming", f"{scheme}{state.fileno()}"]
                passed.append(state.fileno())
            self.qemu = subprocess.Popen(
                [*qemu.arguments(spec, given), *incoming],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=passed,
                start_new_session=apart,
                preexec_fn=die_with_parent(),
            )
        self.children.append(self.qemu)

    def peak_memory(self) -> int:
        """The most host memory that QEMU has held, in bytes; 0 once it has ended."""
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{self.qemu.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
        return 0

    def last_words(self) -> str:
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
