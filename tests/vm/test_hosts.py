"""Other hosts' QEMUs, CPUs, kernels and file systems: a job runs, or gives way with the reason."""

import os
import re
import struct
import subprocess
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from osvhpc.core import places
from osvhpc.vm import capabilities
from tests.vm import qemus
from tests.vm.harness import OSVHPC, empty, lines, run

FUSE, LUSTRE = 0x65735546, 0x0BD00BD0
# The rank proxy makes its calls through syscall(), which so reports Lustre for every file system.
AS_LUSTRE = f"""\
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/syscall.h>
long syscall(long number, long a, long *b, long c, long d, long e, long f)
{{
    long (*real)(long, ...) = dlsym(RTLD_NEXT, "syscall");
    long result = real(number, a, b, c, d, e, f);
    if ((number == SYS_statfs || number == SYS_fstatfs) && !result)
        *b = {LUSTRE};
    return result;
}}
"""


def assert_sums_up(kind, programs, folder, vm="", **env):
    words = ["-np", 2, programs / "ranks", "sum"]
    bare = run(["mpirun", *words], empty(folder))
    guest = run(kind.command("mpirun", *words, vm=vm), folder, kind.environment(**env))
    assert (guest.status, lines(guest.stdout), guest.stderr) == (0, lines(bare.stdout), b"")


def test_rhels_qemu_is_asked_what_it_lacks(tmp_path):
    found = capabilities.of(qemus.rhel(tmp_path))
    assert (found.pvh, "pc-dimm" in found.devices) == (False, True)
    assert found.devices.isdisjoint({"ivshmem-plain", "virtio-9p-pci"})


@pytest.mark.parametrize("vm", ["", "vms_per_node=2,unclot=true", "ram=5G"])
def test_osv_on_rhels_qemu(osv, programs, tmp_path, vm):
    assert_sums_up(osv, programs, tmp_path / "work", vm, OSVHPC_QEMU=qemus.rhel(tmp_path))


def test_a_program_that_is_not_qemu_is_named(tmp_path):
    done = run([*OSVHPC, "exec", "true"], tmp_path, os.environ | {"OSVHPC_QEMU": "/bin/false"})
    assert done.status == 125
    assert b"false does not start a PC" in done.stderr


@pytest.mark.skipif(os.environ.get("OSVHPC_TEST_ACCEL") == "kvm", reason="KVM has the host's bits")
def test_a_guest_that_halts_is_noticed_at_once_and_gives_way(osv, tmp_path):
    """This QEMU forces 52 address bits on its guests, and v0.57.0 halts on those."""
    if osv.env["OSVHPC_KERNEL"] != "v0.57.0":
        pytest.skip("later kernels boot")
    qemu = qemus.with_cpu(tmp_path, "$word,phys-bits=52")
    env = osv.environment(OSVHPC_QEMU=qemu, OSVHPC_BOOT_TIMEOUT="1000")
    reason = rb"its kernel halted \(Assertion failed: mmu::phys_bits"
    refused = run(osv.command("exec", "uname"), empty(tmp_path / "work"), env)
    assert refused.status == 125
    assert re.search(reason, refused.stderr)
    moved = run([*OSVHPC, "exec", "uname"], tmp_path / "work", env)
    assert (moved.status, moved.stdout) == (0, b"Linux\n")
    assert re.match(rb"osvhpc: using a Linux guest: .*" + reason, moved.stderr)


def altered_kernel(kind, folder, symbol, change):
    """An environment whose store has one kernel, with CHANGE made to the bytes at SYMBOL."""
    source = Path(places.store(), "kernels", kind.env["OSVHPC_KERNEL"])
    tree = empty(folder / "tree")
    (kernel,) = source.glob("*.elf")
    data = bytearray(kernel.read_bytes())
    with kernel.open("rb") as file:
        elf = ELFFile(file)
        (found,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(symbol)
        (at,) = elf.address_offsets(found["st_value"])
    change(data, at)
    (tree / "loader-stripped.elf").write_bytes(data)
    for library in source.glob("*/*.so"):
        (tree / library.name).write_bytes(library.read_bytes())
    home = empty(folder / "home" / "store").parent
    (home / "store/linux").symlink_to(Path(places.store(), "linux"))
    Path(places.cache()).mkdir(exist_ok=True)
    (home / "cache").symlink_to(places.cache())
    env = os.environ | {"OSVHPC_HOME": str(home)}
    subprocess.run([*OSVHPC, "kernel", "import", tree], env=env, check=True, capture_output=True)
    return env


def reorder_operations(data, at):
    """As if two vnode operations had changed places."""
    operations = list(struct.unpack_from("<23Q", data, at))
    operations[15], operations[16] = operations[16], operations[15]
    struct.pack_into("<23Q", data, at, *operations)


def save_elsewhere(data, at):
    """As if OSv saved the FPU in a routine that the runtime does not know."""
    data[at : at + 8] = b"\x48\x8d\x05" + struct.pack("<i", 1) + b"\xc3"  # lea 1f(%rip),%rax; ret
    data[at + 8 : at + 20] = b"\xb8\xff\xff\xff\xff\x89\xc2\x48\x0f\xae\x27\xc3"  # 1: its own XSAVE


@pytest.mark.parametrize(
    ("symbol", "change", "reason"),
    [
        ("rofs_vnops", reorder_operations, b"its vnode operations differ"),
        ("resolve_fpu_state_save", save_elsewhere, b"it saves the FPU in another way"),
    ],
    ids=["vfs", "fpu"],
)
def test_an_unknown_kernel_is_refused(osv, tmp_path, symbol, change, reason):
    env = altered_kernel(osv, tmp_path, symbol, change)
    done = run([*OSVHPC, "exec", "uname"], empty(tmp_path / "work"), env)
    assert (done.status, done.stdout) == (0, b"Linux\n")
    assert done.stderr.startswith(b"osvhpc: using a Linux guest: ")
    assert b"is not one that osvhpc knows: " + reason in done.stderr


def test_a_runtime_that_cannot_be_built_gives_way(osv, tmp_path):
    def hide(data, _):
        name = b"\0fpu_state_save_xsave\0"
        at = data.index(name)
        data[at : at + len(name)] = name.upper()

    env = altered_kernel(osv, tmp_path, "rofs_vnops", hide)
    done = run([*OSVHPC, "exec", "uname"], empty(tmp_path / "work"), env)
    assert (done.status, done.stdout) == (0, b"Linux\n")
    assert re.match(rb"osvhpc: using a Linux guest: .* lacks fpu_state_save_xsave", done.stderr)


def test_mpi_io_is_not_led_to_lustres_ioctls(osv, programs, tmp_path):
    library = tmp_path / "lustre.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=AS_LUSTRE, text=True, check=True)
    words, folder = ["-np", 2, programs / "reduce", "field"], tmp_path / "work"
    bare = run(["mpirun", *words], empty(folder))
    guest = run(
        osv.command("mpirun", *words), empty(folder), osv.environment(LD_PRELOAD=str(library))
    )
    assert (guest.status, guest.files) == (0, bare.files)
    assert guest.stderr.decode().split() == [hex(FUSE)] * 2
