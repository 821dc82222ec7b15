"""The C that ships."""

import re
import subprocess
from pathlib import Path

import pytest

import osvhpc
from osvhpc.guests import toolchain
from osvhpc.guests.osv import osv_guest


@pytest.mark.parametrize("kind", ["osv", "linux", "host", "boot", "switch", "preload"])
def test_the_runtime_builds_without_a_warning(kind, tmp_path):
    sources = [path for path in toolchain.files_of(kind) if path.suffix != ".h"]
    flags = osv_guest.FLAGS if kind == "osv" else ("-shared", "-fPIC")
    assert toolchain.compile_with([*flags, *sources, "-o", tmp_path / kind]) == ""


def test_the_osv_runtime_calls_nothing_that_newer_headers_rename():
    """From glibc 2.38 on, these become __isoc23_strtol and its like, which OSv lacks."""
    renamed = re.compile(r"\b(ato[il]+|(str|wcs)to(u?ll?|u?q|[iu]max)(_l)?|v?[fs]?w?scanf)\s*\(")
    assert not [path.name for path in toolchain.files_of("osv") if renamed.search(path.read_text())]


def test_the_osv_runtime_does_without_pthread_once():
    """OSv's hangs when three threads call it together, as ranks can when they start."""
    files = toolchain.files_of("osv")
    assert not [path.name for path in files if "pthread_once(" in path.read_text()]


def test_the_benchmarks_build_without_a_warning():
    sources = list(Path(osvhpc.__file__).parent.glob("bench/**/*.c"))
    assert sources
    command = ["mpicc", "-O2", "-Wall", "-Wextra", "-fopenmp", "-fsyntax-only", *sources]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
