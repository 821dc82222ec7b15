"""Jobs with `root=`. The quick tests' root holds copies of the host's MPI and a few programs."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from osvhpc.bench import rooted
from tests import roots
from tests.guests import BUILTIN
from tests.vm.harness import OSVHPC, empty, lines, run
from tests.vm.restarts import STEPS, Restless

SOLVER = "/opt/case/bin/only-in-the-root"
ENV = ["PATH=/opt/case/bin:/usr/bin", "FROM_ROOT=root's", "OVERRIDDEN=root's"]


@pytest.fixture(scope="module")
def image(programs, tmp_path_factory):
    """An OCI archive of two layers."""
    folder = tmp_path_factory.mktemp("root")
    own = {f"/usr/bin/{name}": shutil.which(name) for name in ("cat", "env", "cp")}
    files = rooted.host_files({SOLVER: str(programs / "reduce"), **own})
    base = rooted.write_tar(files, folder / "base.tar").read_bytes()
    top = roots.tar({"etc/os-release": b"ID=ours\n", "usr/bin/.wh.cp": b""})
    (folder / "image.tar").write_bytes(roots.tar(roots.oci_files([base, top], ENV, pack=bytes)))
    return folder / "image.tar"


def without_mpi(folder):
    """A PATH with all the host's commands but MPI's."""
    folder.mkdir()
    for path in Path("/usr/bin").iterdir():
        if not path.name.startswith(("mpi", "orte", "ompi", "prte", "hydra")):
            (folder / path.name).symlink_to(path)
    return str(folder)


def test_the_roots_launcher_runs_its_solver_with_no_mpi_on_the_host(
    quick_guest, programs, image, tmp_path
):
    for name in ("bare", "guest"):
        (tmp_path / name).mkdir()
    bare = run(["mpirun", "-np", 2, programs / "reduce", "out"], tmp_path / "bare")
    words = ("-np", 2, os.path.basename(SOLVER), "out")
    env = quick_guest.environment(PATH=without_mpi(tmp_path / "path"))
    ours = run(quick_guest.command("mpirun", *words, vm=f"root={image}"), tmp_path / "guest", env)
    assert (ours.status, lines(ours.stdout), ours.files) == (0, lines(bare.stdout), bare.files)


@pytest.mark.long
def test_a_root_runs_in_a_sandbox(quick_guest, image, tmp_path):
    roots.write(tmp_path, {"dummy": b"outside\n"})
    vm, work = f"root={image},sandbox=true", empty(tmp_path / "work")
    ours = run(
        quick_guest.command("mpirun", "-np", 2, SOLVER, vm=vm), work, quick_guest.environment()
    )
    assert lines(ours.stdout) == [b"rank 0 has 12285", b"rank 1 has 12285"], ours.stderr
    words = quick_guest.command("exec", "cat", "/etc/os-release", "../dummy", vm=vm)
    assert run(words, work, quick_guest.environment()).stdout == b"ID=ours\n"


def test_a_rank_sees_the_root_and_the_jobs_folders_alone(quick_guest, image, tmp_path):
    work, shared = tmp_path / "work", Path("/usr/include")
    roots.write(work, {"here": b"here\n"})
    paths = ("/etc/os-release", "here", shared / "errno.h", "/etc/debian_version", "/usr/bin/cp")
    vm, env = f"root={image},share={shared}", quick_guest.environment(LC_ALL="C")
    ours = run(quick_guest.command("exec", "cat", *paths, vm=vm), work, env)
    assert ours.stdout == b"ID=ours\nhere\n" + (shared / "errno.h").read_bytes()
    assert (ours.status, ours.stderr.count(b"No such file or directory")) == (1, 2)


def test_a_rank_has_the_roots_variables(osv, image, tmp_path):
    given = {"FROM_ROOT": "x", "KEPT": "y", "APPTAINERENV_OVERRIDDEN": "z", "LD_LIBRARY_PATH": "/x"}
    words = osv.command("exec", "cat", "/proc/self/environ", vm=f"root={image}")
    found = run(words, tmp_path, osv.environment(**given)).stdout.decode().split("\0")
    assert {*ENV[:2], "KEPT=y", "OVERRIDDEN=z"} <= {*found}
    assert "LD_LIBRARY_PATH=/x" not in found


def test_a_jobs_script_runs_on_the_host_and_its_mpirun_in_the_root(osv, image, tmp_path):
    script = f"test ! -e {SOLVER} && mpirun -np 2 {SOLVER}"
    ours = run(
        osv.command("job run", "sh", "-c", script, vm=f"root={image}"), tmp_path, osv.environment()
    )
    assert (ours.status, lines(ours.stdout)) == (0, [b"rank 0 has 12285", b"rank 1 has 12285"])


@pytest.mark.long
def test_a_later_mpirun_has_a_working_folder_that_the_script_did_not(quick_guest, image, tmp_path):
    script = "cd /usr/include && mpirun -np 1 cat errno.h"
    command = quick_guest.command("job run", "sh", "-c", script, vm=f"root={image}")
    ours = run(command, tmp_path, quick_guest.environment())
    assert ours.stdout == Path("/usr/include/errno.h").read_bytes(), ours.stderr


def test_a_program_that_only_the_host_has_is_not_found(image, tmp_path):
    ours = run([*OSVHPC, "exec", "--vm", f"root={image}", "ls"], tmp_path)
    assert ours.status == 127
    assert b"ls: no such program in the root" in ours.stderr


@pytest.mark.parametrize(
    ("more", "cure"), [("", b"holds its own mpirun"), (",sandbox=true", b"the host's launcher")]
)
def test_a_launcher_that_the_roots_mpi_cannot_join_is_refused(tmp_path, more, cure):
    files = {"usr/bin/solver": (0o755, b"#!/usr/bin/python3\n"), "usr/lib/libmpich.so.12": b""}
    (tmp_path / "mpich.tar").write_bytes(roots.tar(files))
    ours = run([*OSVHPC, "mpirun", "--vm", f"root=mpich.tar{more}", "-np", 2, "solver"], tmp_path)
    assert (ours.status, cure in ours.stderr) == (2, True)
    assert b"solver would run as 2 jobs of one rank" in ours.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The folder of each kind of source, for a root with little but `cat`."""
    folder = tmp_path_factory.mktemp("sources")
    files = rooted.host_files({"/usr/bin/cat": shutil.which("cat")}, with_launcher=False)
    root = roots.write(folder / "folder", {"etc/os-release": b"ID=ours\n"})
    subprocess.run(["tar", "-xf", rooted.write_tar(files, folder / "base"), "-C", root], check=True)
    roots.write_sources(root)
    return folder


def assert_composes(osv, source, folder):
    words = [*OSVHPC, "compose", source, "-o", "disk", "--run", "cat /etc/os-release"]
    subprocess.run(words, cwd=folder, check=True, env=osv.environment())
    ours = run([*OSVHPC, "run", "disk"], folder, osv.environment())
    assert (ours.status, ours.stdout) == (0, b"ID=ours\n")


def test_an_image_is_composed_from_a_root(osv, image, tmp_path):
    assert_composes(osv, image, tmp_path)
    words = [*OSVHPC, "run", "disk", "cat", *["/proc/sys/kernel/random/boot_id"] * 2]
    first, second = run(words, tmp_path, osv.environment()).stdout.decode().split()
    assert (first, uuid.UUID(first).version) == (second, 4)


@pytest.mark.long
@pytest.mark.parametrize("source", roots.SOURCES)
def test_an_image_is_composed_from_each_kind_of_source(osv, sources, source, tmp_path):
    assert_composes(osv, sources / source, tmp_path)


@pytest.mark.long
def test_a_published_root_runs_and_composes_by_its_name(quick_guest, sources, tmp_path):
    def package(*words, **env):
        subprocess.run([*OSVHPC, "package", *words], check=True, env=os.environ | env)

    author, repository = {"OSVHPC_HOME": str(tmp_path / "author")}, tmp_path / "repository"
    package("import", "--root", sources / "root.sif", "--name", "published", **author)
    package("publish", "published", "--to", repository, **author)
    package("pull", "published", "--from", repository)
    words = quick_guest.command("exec", "cat", "/etc/os-release", vm="root=published")
    ours = run(words, work := empty(tmp_path / "work"), quick_guest.environment())
    assert (ours.status, ours.stdout) == (0, b"ID=ours\n"), ours.stderr
    if quick_guest is not BUILTIN:
        assert_composes(quick_guest, "published", work)


def test_a_job_in_a_root_is_stopped_and_restored(osv, programs, tmp_path):
    program = programs / "restless"  # at the host's path, where the bare run finds it
    root = rooted.write_tar(rooted.host_files({str(program): str(program)}), tmp_path / "root.tar")
    with Restless(osv, program, tmp_path, 2, vm=f"ram=256M,root={root},share={tmp_path}") as job:
        job.start()
        job.reach(STEPS // 2)
        job.start(f"restore={job.stop()}")
        job.assert_ends_whole()
