"""MPI jobs under the real mpirun, beside the same jobs on bare metal."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.vm.harness import OSVHPC, empty, lines, run

PITZ_DAILY = Path("/usr/share/doc/openfoam-examples/examples/incompressible/simpleFoam/pitzDaily")


def both(kind, folder, *words, stdin=b"", prepare=empty, **env):
    bare = run(["mpirun", *words], prepare(folder), kind.environment(**env), stdin)
    guest = run(kind.command("mpirun", *words), prepare(folder), kind.environment(**env), stdin)
    return bare, guest


def assert_same(bare, guest):
    assert (bare.status, bool(bare.stdout)) == (0, True)
    assert (guest.status, guest.stderr) == (0, bare.stderr)
    assert lines(guest.stdout) == lines(bare.stdout)
    assert guest.files == bare.files


@pytest.mark.parametrize(
    "words", [["ranks", "sum"], ["objects"], ["integral"], ["ranks", "outlive"]], ids="-".join
)
def test_program(osv, programs, tmp_path, words):
    assert_same(*both(osv, tmp_path, "-np", 2, programs / words[0], *words[1:]))


@pytest.mark.parametrize(("how", "status"), [("abort", 9), ("early", 5)])
def test_a_failing_rank_in_linux(programs, tmp_path, how, status):
    shims = subprocess.check_output([*OSVHPC, "shims"], text=True).strip()
    env = os.environ | {"PATH": f"{shims}:{os.environ['PATH']}", "OSVHPC_GUEST": "linux"}
    guest = run(["mpiexec", "-np", 2, programs / "ranks", how], tmp_path, env)
    assert (guest.status, b"osvhpc:" in guest.stderr) == (status, False)
    jobs = Path(os.environ["OSVHPC_HOME"]).glob("jobs/*/job.json")
    assert any(str(tmp_path) in path.read_text() for path in jobs), "it ran on the host"


def test_more_ranks_than_cores(osv, programs, tmp_path):
    ranks = min(len(os.sched_getaffinity(0)), 6) + 2
    assert_same(*both(osv, tmp_path, "-np", ranks, programs / "ranks", "sum"))


def test_over_tcp(osv, programs, tmp_path):
    options = ("--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo")
    assert_same(*both(osv, tmp_path, "-np", 2, *options, programs / "ranks", "sum"))


def test_options_of_mpirun(quick_guest, programs, tmp_path):
    first = ("-np", 1, "-x", "GIVEN=a b", "--wdir", programs, programs / "ranks", "where", "one")
    second = ("-np", 1, programs / "ranks", "where", "two")
    bare, guest = both(quick_guest, tmp_path, "--tag-output", *first, ":", *second, stdin=b"input")
    assert f"[1,0]<stdout>:one a b in {programs} read input".encode() in bare.stdout
    assert_same(bare, guest)


@pytest.mark.parametrize(
    ("how", "status"), [("exit", 7), ("abort", 9), ("segv", 139), ("early", 5)]
)
def test_a_failing_rank_gives_its_status(osv, programs, tmp_path, how, status):
    bare, guest = both(osv, tmp_path, "-np", 2, programs / "ranks", how)
    assert (bare.status, guest.status) == (status, status)
    assert b"osvhpc:" not in guest.stderr


def test_without_a_launcher(osv, programs, tmp_path):
    words = (programs / "ranks", "sum")
    guest = run(osv.command("exec", *words), tmp_path, osv.environment())
    assert_same(run(words, tmp_path), guest)


def test_exec_under_plain_mpirun(osv, programs, tmp_path):
    words = (programs / "ranks", "sum")
    command = ["mpirun", "-np", 2, *osv.command("exec", *words)]
    guest = run(command, tmp_path, osv.environment())
    assert_same(run(["mpirun", "-np", 2, *words], tmp_path), guest)


@pytest.mark.parametrize("name", ["mpirun", "mpiexec"])
def test_shims(osv, tmp_path, name):
    shims = subprocess.check_output([*OSVHPC, "shims"], text=True).strip()
    env = osv.environment(PATH=f"{shims}:{os.environ['PATH']}", OSVHPC_GUEST=osv.flags[1])
    guest = run([name, "-np", 1, "head", "-n1", "/proc/meminfo"], tmp_path, env)
    assert guest.status == 0, guest.stderr
    assert 2**19 < int(guest.stdout.split()[1]) <= 2**20, "that is not the guest's 1 GiB"


def test_netpipe_finds_its_messages_intact(osv, tmp_path):
    words = ("-np", 2, "NPopenmpi", "-i", "-n", 3, "-u", 2**20)
    bare, guest = both(osv, tmp_path, *words)
    assert (guest.status, guest.files) == (0, bare.files)
    assert guest.stderr.count(b"check passed") == bare.stderr.count(b"check passed") > 20


@pytest.fixture(scope="module")
def pitz_daily(tmp_path_factory):
    case = tmp_path_factory.mktemp("foam") / "case"
    shutil.copytree(PITZ_DAILY, case)
    header = "FoamFile { version 2.0; format ascii; class dictionary; object decomposeParDict; }"
    (case / "system/decomposeParDict").write_text(
        f"{header}\nnumberOfSubdomains 2; method simple; coeffs {{ n (2 1 1); }}\n"
    )
    with (case / "system/controlDict").open("a") as control:
        control.write("#remove functions\nendTime 3; writeInterval 3; writeFormat binary;\n")
    env = {**os.environ, "WM_PROJECT_DIR": "/usr/share/openfoam"}
    for tool in ("blockMesh", "decomposePar"):
        subprocess.run([tool], cwd=case, env=env, check=True, capture_output=True)
    return case


def test_openfoam_writes_the_same_fields(quick_guest, pitz_daily, tmp_path):
    def prepare(folder):
        return shutil.copytree(pitz_daily, empty(folder), dirs_exist_ok=True)

    words = ("-np", 2, "simpleFoam", "-parallel")
    bare, guest = both(
        quick_guest, tmp_path, *words, prepare=prepare, WM_PROJECT_DIR="/usr/share/openfoam"
    )
    assert (guest.status, guest.stderr) == (0, bare.stderr)
    assert {"processor0/3/U", "processor1/3/p"} <= guest.files.keys()
    assert [name for name in bare.files if guest.files[name] != bare.files[name]] == []
