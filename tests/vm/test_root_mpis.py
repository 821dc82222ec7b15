"""Roots whose MPI is not the host's: Debian 13, and each installation in OSVHPC_TEST_MPI."""

import glob
import os
import subprocess
from pathlib import Path

import pytest

from osvhpc.bench.codes import own
from tests import roots
from tests.guests import PROGRAMS
from tests.vm.harness import OSVHPC, empty, lines, run
from tests.vm.restarts import STEPS, Restless
from tests.vm.test_codes import prefix  # noqa: F401
from tests.vm.test_root import without_mpi

pytestmark = pytest.mark.long
CROWDED = {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def hiding_mpi():
    """What to put before a command, so that the host's Open MPI and PMIx are not there at all."""
    words = ["bwrap", "--dev-bind", "/", "/"]
    for pattern in ("lib/*/openmpi", "lib/*/pmix*", "share/openmpi"):
        words += [w for path in glob.glob(f"/usr/{pattern}") for w in ("--tmpfs", path)]
    for name in ("mpi", "open-", "pmix"):
        for path in Path("/usr/lib/x86_64-linux-gnu").glob(f"lib{name}*.so.*"):
            words += [] if path.is_symlink() else ["--ro-bind", os.devnull, path]
    return words


def test_debian_13_runs_with_no_mpi_on_the_host(quick_guest, programs, tmp_path):
    words = ("-np", 2, programs / "reduce", "out")
    bare = run(["mpirun", *words], empty(tmp_path / "bare"))
    env = quick_guest.environment(PATH=without_mpi(tmp_path / "path"), **CROWDED)
    vm = f"root={roots.debian_13()},share={programs}"
    command = [*hiding_mpi(), *quick_guest.command("mpirun", *words, vm=vm)]
    ours = run(command, empty(tmp_path / "guest"), env)
    assert (ours.status, b"component" in ours.stderr) == (0, False), ours.stderr
    assert (lines(ours.stdout), ours.files) == (lines(bare.stdout), bare.files)


def test_debian_13_is_stopped_and_restored(quick_guest, programs, tmp_path):
    vm = f"ram=512M,root={roots.debian_13()},share={programs}:{tmp_path}"
    with Restless(quick_guest, programs / "restless", tmp_path, 2, vm=vm, **CROWDED) as job:
        job.env["PATH"] = without_mpi(tmp_path / "path")
        job.start()
        job.reach(STEPS // 2)
        job.start(f"restore={job.stop()}")
        job.assert_ends_whole()


def test_another_mpi_runs_with_its_own_launcher(quick_guest, prefix, tmp_path):  # noqa: F811
    own.build(PROGRAMS / "ranks.c", (work := empty(tmp_path / "work")) / "ranks", prefix)
    words = ("-np", 2, "./ranks", "sum")
    bare = run([own.launcher_of(prefix), *words], work, os.environ | CROWDED)
    env = quick_guest.environment(PATH=without_mpi(tmp_path / "path"), **CROWDED)
    vm = f"root={roots.of_mpi(prefix, tmp_path)}"
    ours = run(quick_guest.command("mpirun", *words, vm=vm), work, env)
    assert (ours.status, len(lines(bare.stdout))) == (0, 2), ours.stderr
    assert lines(ours.stdout) == lines(bare.stdout)


def test_an_image_is_composed_from_a_conda_environment(osv, prefix, tmp_path):  # noqa: F811
    if not (prefix / "conda-meta").is_dir():
        pytest.skip(f"{prefix} is no conda environment")
    name = next(n for n in ("mpichversion", "ompi_info") if (prefix / "bin" / n).exists())
    bare = run([prefix / "bin" / name, "--version"], tmp_path)
    compose = [*OSVHPC, "compose", prefix, "-o", tmp_path / "disk", "--run", f"{name} --version"]
    subprocess.run(compose, check=True, env=osv.environment())
    ours = run([*OSVHPC, "run", "disk"], tmp_path, osv.environment())
    (tmp_path / "disk").unlink()
    assert (ours.status, ours.stdout) == (0, bare.stdout), ours.stderr
    assert b"MPI" in ours.stdout
