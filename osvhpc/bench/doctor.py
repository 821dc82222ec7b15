"""Describes the host, tries what a job needs of it, and ends with a job in each guest."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from osvhpc import __version__
from osvhpc.bench import host, selftest
from osvhpc.core import places, tools
from osvhpc.core.config import settings
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, from_os_error
from osvhpc.guests import toolchain
from osvhpc.packages.kernels import linux_kernels, osv_kernels
from osvhpc.vm import accel, capabilities, qemu

OK, LIMIT, FAULT = "ok", "limit", "fault"
_DEVICES = {"9p": "virtio-9p-pci", "virtiofs": "vhost-user-fs-pci", "VFIO": "vfio-pci"}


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


def _installed(find: Callable[[], str], debian: str, rhel: str, otherwise: str = "") -> str:
    """What FIND gives. If that is missing, the cure names its package in both families."""
    try:
        return find()
    except OsvhpcError as error:
        cure = f"install {debian} (Debian, Ubuntu) or {rhel} (RHEL and its kin)"
        raise OsvhpcError(error.message, f"{cure}, or {otherwise}" if otherwise else cure) from None


def _version(program: str) -> str:
    said = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace")
    return f"{program}: {next(iter(said.stdout.splitlines()), 'no version')}"


def _folders() -> str:
    for folder in (places.cache(), places.jobs()):
        os.makedirs(folder, 0o700, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OsvhpcError(f"you cannot write in {folder}", "OSVHPC_HOME moves it")
    return f"{places.store()}, {places.cache()}, {places.running()}"


def _qemu(chosen: Settings) -> str:
    by_setting = "name it in the `qemu` setting"
    path = _installed(
        lambda: qemu.find_qemu(chosen.qemu), "qemu-system-x86", "qemu-kvm", by_setting
    )
    return _version(path)


def _qemu_features(chosen: Settings) -> str:
    offered = capabilities.of(qemu.find_qemu(chosen.qemu))
    features = {name: device in offered.devices for name, device in _DEVICES.items()}
    features |= {"PVH": offered.pvh, "user networking": offered.user_network}
    listed = (name if there else f"no {name}" for name, there in features.items())
    return f"{', '.join(listed)}, up to {offered.most_vcpus} vCPUs"


def _compiler() -> str:
    return _version(_installed(toolchain.find_compiler, "gcc and libc6-dev", "gcc"))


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

    return _installed(
        lambda: launch.find_real("mpirun", chosen.mpirun),
        "openmpi-bin",
        "openmpi with `module load mpi`",
        "load your site's MPI module, or set OSVHPC_MPIRUN",
    )


def _image_tools() -> str:
    def find(program: str, debian: str, rhel: str) -> str:
        return _installed(lambda: tools.find(program, debian), debian, rhel)

    disks = find("qemu-img", "qemu-utils", "qemu-img")
    return f"{disks}, {find('ssh-keygen', 'openssh-client', 'openssh-clients')}"


def _self_test(guest: str, chosen: Settings, mpirun: str | None) -> str:
    if guest == "linux":
        name = linux_kernels.choose(chosen.linux_kernel).version
    elif kernel := osv_kernels.choose(chosen.kernel):
        name = kernel.name
    else:
        raise OsvhpcError("there is no kernel, so jobs get Linux guests", osv_kernels.GET_ONE)
    accelerator = accel.choose(os.path.abspath(qemu.find_qemu(chosen.qemu)), chosen.accel)[0]
    return f"{name} {selftest.run(guest, accelerator, mpirun)}"


def _description() -> Iterator[Finding]:
    yield Finding("osvhpc", OK, __version__)
    yield _try("system", host.system, LIMIT)
    yield Finding("Python", OK, f"{sys.executable}: {platform.python_version()}")
    yield _try("CPU", host.cpu, LIMIT)
    yield _try("size", host.size, LIMIT)
    yield _try("address bits", host.address_bits, LIMIT)
    yield _try("vectors", host.vector_extensions, LIMIT)


def examine() -> Iterator[Finding]:
    yield from _description()
    yield (read := _try("settings", lambda: settings.load() and places.user_settings()))
    if read.state != OK:
        return
    chosen = settings.load()
    yield (folders := _try("folders", _folders))
    yield (emulator := _try("QEMU", lambda: _qemu(chosen)))
    if folders.state == emulator.state == OK:
        yield (emulator := _try("QEMU features", lambda: _qemu_features(chosen)))
    yield _try("C compiler", _compiler)
    yield (mpirun := _try("mpirun", lambda: _version(_mpirun(chosen))))
    yield _try("cloud images", _image_tools, LIMIT)
    if folders.state == emulator.state == OK:
        launcher = _mpirun(chosen) if mpirun.state == OK else None
        test = functools.partial(_self_test, chosen=chosen, mpirun=launcher)
        yield _try("KVM", lambda: _kvm(chosen), LIMIT)
        yield (osv := _try("OSv guest", lambda: test("osv"), LIMIT))
        yield _try("Linux guest", lambda: test("linux"), LIMIT if osv.state == OK else FAULT)
