"""Other distributions' compilers and C libraries, from the prefixes in OSVHPC_TEST_TOOLCHAINS.

Each is a conda environment with gcc_linux-64 and sysroot_linux-64, whose glibc is that of a kin
of RHEL's."""

import os
import subprocess
from pathlib import Path

import pytest

from osvhpc.guests import toolchain
from osvhpc.guests.osv import osv_guest as osv_guest
from tests.guests import PROGRAMS
from tests.vm.harness import empty, run

PREFIXES = [Path(p) for p in os.environ.get("OSVHPC_TEST_TOOLCHAINS", "").split(":") if p]
pytestmark = [pytest.mark.long, pytest.mark.parametrize("prefix", PREFIXES, ids=lambda p: p.name)]


def compiler(prefix):
    return str(prefix / "bin/x86_64-conda-linux-gnu-gcc")


@pytest.mark.parametrize("kind", ["osv", "linux", "host"])
def test_the_runtime_builds_without_a_warning(prefix, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "find_compiler", lambda: compiler(prefix))
    sources = [path for path in toolchain.files_of(kind) if path.suffix != ".h"]
    flags = osv_guest.FLAGS if kind == "osv" else ("-shared", "-fPIC")
    assert toolchain.compile_with([*flags, *sources, "-o", tmp_path / kind]) == ""


def test_that_runtime_serves_that_glibc(prefix, osv, guest_home, tmp_path, monkeypatch):
    home = empty(tmp_path / "home")
    (home / "store").symlink_to(guest_home / "store")
    monkeypatch.setenv("OSVHPC_HOME", str(home))
    monkeypatch.setattr(toolchain, "find_compiler", lambda: compiler(prefix))
    toolchain.build("osv", osv_guest.FLAGS)  # the job finds it in the cache

    libraries = prefix / "x86_64-conda-linux-gnu/sysroot/lib64"
    linking = f"-Wl,--dynamic-linker={libraries}/ld-linux-x86-64.so.2,-rpath={libraries}"
    for name, *words in (["xstate", "survive"], ["files", "names"], ["system", "threads"]):
        command = [compiler(prefix), "-std=gnu11", "-fPIE", "-pie", PROGRAMS / f"{name}.c", linking]
        subprocess.run([*command, "-pthread", "-lm", "-ldl", "-o", tmp_path / name], check=True)
        bare = run([tmp_path / name, *words], empty(tmp_path / "work"))
        assert (bare.status, bool(bare.stdout)) == (0, True)
        guest = osv.command("exec", tmp_path / name, *words)
        assert run(guest, empty(tmp_path / "work"), osv.environment()) == bare
    assert len(list(home.glob("cache/runtime/[!.]*"))) == 1
