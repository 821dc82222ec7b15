"""Tries each thing that a job needs of its host."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from osvhpc.bench.bed import OSVHPC
from osvhpc.core import places, settings, tools
from osvhpc.core.errors import OsvhpcError, from_os_error
from osvhpc.core.options import Settings
from osvhpc.guests import toolchain
from osvhpc.packages import kernels, linux_kernels
from osvhpc.vm import accel, qemu

OK, LIMIT, FAULT = "ok", "limit", "fault"


class Finding(NamedTuple):
    part: str
    state: str
    """A limit costs speed or a feature. A fault keeps jobs from running."""
    detail: str
    cure: str = ""


def _try(part: str, look: Callable[[], str], otherwise: str = FAULT) -> Finding:
    try:
        try:
            return Finding(part, OK, look())
        except OSError as error:
            raise from_os_error(error) from None
    except OsvhpcError as error:
        return Finding(part, otherwise, error.message, error.hint)


def _version(program: str) -> str:
    said = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    return f"{program}: {next(iter(said.stdout.splitlines()), 'no version')}"


def _folders() -> str:
    for folder in (places.cache(), places.jobs()):
        os.makedirs(folder, 0o700, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OsvhpcError(f"you cannot write in {folder}", "OSVHPC_HOME moves it")
    return f"{places.store()}, {places.cache()}, {places.running()}"


def _kvm(chosen: Settings) -> str:
    if chosen.accel == "tcg":
        raise OsvhpcError("the accel setting asks for emulation, which is slow", "set it to auto")
    if problem := accel.kvm_problem(os.path.abspath(qemu.find_qemu(chosen.qemu))):
        raise OsvhpcError(
            f"guests are emulated, which is slow: {problem}",
            "use a node with hardware virtualization, as a member of its kvm group",
        )
    return "it works"


def _mpirun(chosen: Settings) -> str:
    from mpirun_shim import launch

    return _version(launch.find_real("mpirun", chosen.mpirun))


def _boot(kind: str, name: str) -> str:
    began = time.monotonic()
    command = [*OSVHPC, "exec", "--guest", kind, "--vm", "ram=256M,vcpus=1", "true"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        said = [line.removeprefix("osvhpc: ") for line in os.fsdecode(done.stderr).splitlines()]
        said = [line for line in said if not line.startswith("emulating")] or ["it failed"]
        raise OsvhpcError(said[0], said[-1] if said[1:] else "")
    return f"{name} ran a program in {time.monotonic() - began:.1f} s"


def _osv(chosen: Settings) -> str:
    if not (kernel := kernels.choose(chosen.kernel)):
        raise OsvhpcError("there is no kernel, so jobs get Linux guests", kernels.GET_ONE)
    return _boot("osv", kernel.name)


def _linux(chosen: Settings) -> str:
    return _boot("linux", linux_kernels.choose(chosen.linux_kernel).version)


def _image_tools() -> str:
    return ", ".join(map(tools.find, ("qemu-img", "ssh-keygen"), ("qemu-utils", "openssh-client")))


def examine() -> Iterator[Finding]:
    yield (read := _try("settings", lambda: settings.load() and places.user_settings()))
    if read.state != OK:
        return
    chosen = settings.load()
    needs = [
        _try("folders", _folders),
        _try("QEMU", lambda: _version(qemu.find_qemu(chosen.qemu))),
        _try("C compiler", toolchain.find_compiler),
    ]
    yield from needs
    yield _try("mpirun", lambda: _mpirun(chosen))
    yield _try("cloud images", _image_tools, LIMIT)
    if needs[0].state == needs[1].state == OK:
        yield _try("KVM", lambda: _kvm(chosen), LIMIT)
        yield (osv := _try("OSv guest", lambda: _osv(chosen), LIMIT))
        yield _try("Linux guest", lambda: _linux(chosen), LIMIT if osv.state == OK else FAULT)
