"""The suite's own small programs, other MPI libraries, and what they needed of the runtime."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from mpirun_shim import kinds
from osvhpc.bench.codes import own, suite
from osvhpc.bench.codes.case import Case, Command
from tests.guests import PROGRAMS
from tests.vm.harness import Job, empty, lines, processes_under, run, wait_until

PREFIXES = [Path(each) for each in os.environ.get("OSVHPC_TEST_MPI", "").split(":") if each]
NO_OTHER = pytest.mark.skip(reason="OSVHPC_TEST_MPI lists no prefixes of other MPI installations")
PATIENCE = 140
# mpirun says this when the child that starts a daemon is quicker than it.
SETPGID_RACE = re.compile(rb".*Warning: setpgid.* failed in parent.*\n")


def results(kind, case, folder):
    """On bare metal and in a guest of that kind."""
    mpirun, found = case.mpirun or "mpirun", []
    words = ("-np", 2, *case.prepare(empty(folder)).words)
    for command in ([mpirun, *words], kind.command("mpirun", *words, vm=case.vm)):
        (folder / "data").unlink(missing_ok=True)
        found.append(run(command, folder, kind.environment(OSVHPC_MPIRUN=mpirun)))
    return found


def assert_same(bare, guest):
    assert (bare.status, bool(bare.stdout)) == (0, True)
    assert (guest.status, guest.stdout) == (0, bare.stdout), guest.stderr
    said = SETPGID_RACE.sub(b"", guest.stderr)
    assert said in (b"", bare.stderr)  # Open MPI 5 may warn of the host's own interfaces
    assert guest.files == bare.files


@pytest.mark.parametrize("case", own.cases()[1:], ids=lambda case: case.name)
def test_own_program(osv, tmp_path, case):
    assert_same(*results(osv, case, tmp_path))


def test_a_file_pointer_is_shared_by_guests_that_are_one_node(osv, tmp_path):
    (case,) = suite.choose(["mpiio"], [])
    assert_same(*results(osv, replace(case, vm="vms_per_node=2,unclot=true"), tmp_path))


def test_the_suite_reports_a_fallback_and_a_difference(programs, tmp_path):
    words = (str(programs / "tracer"), "head", "-n1", "/proc/meminfo")
    row = suite.run(Case("memory", lambda _: Command(words), own.read), PATIENCE)
    assert (row.verdict, row.guest) == (suite.DIFFERS, "Linux")
    assert "ptrace" in row.fallback or "no OSv kernel" in row.fallback
    assert "MemTotal" in row.detail


def test_segments_and_other_ranks_descriptors(osv, programs, tmp_path):
    words = ("-np", 2, programs / "segments")
    bare = run(["mpirun", *words], tmp_path)
    guest = run(osv.command("mpirun", *words), tmp_path, osv.environment())
    assert b"1 reads 13: the file of 0" in bare.stdout
    assert (guest.status, lines(guest.stdout)) == (0, lines(bare.stdout))


@pytest.fixture(params=PREFIXES or [pytest.param(None, marks=NO_OTHER)], ids=str)
def prefix(request):
    return request.param


@pytest.mark.parametrize("name", ["messages", "mpiio"])
def test_another_mpi(quick_guest, prefix, tmp_path, name):
    (case,) = [case for case in own.cases(prefix) if case.name.endswith(name)]
    assert_same(*results(quick_guest, case, tmp_path))


def test_a_killed_job_leaves_no_segment(osv, prefix, tmp_path):
    own.build(PROGRAMS / "ranks.c", tmp_path / "ranks", prefix)
    before, words = {*os.listdir("/dev/shm")}, ("-np", 2, tmp_path / "ranks", "wait")
    with Job(osv, tmp_path / "job", *words, OSVHPC_MPIRUN=own.launcher_of(prefix)) as job:
        job.await_files("ready-0", "ready-1")
        opened = {
            os.path.realpath(path)
            for pid in processes_under(job.folder)
            for path in Path(f"/proc/{pid}/fd").glob("*")
        }
        job.process.kill()
        wait_until(lambda: not processes_under(job.folder))
    assert not opened & {f"/dev/shm/{name}" for name in {*os.listdir("/dev/shm")} - before}
    wait_until(lambda: not [*job.folder.glob("osvhpc-*/job-*")])


def assert_in_guests(outcome, ranks):
    assert outcome.status == 0, outcome.stderr
    sizes = [int(line.split()[1]) for line in outcome.stdout.splitlines()]
    assert [2**18 < size <= 2**20 for size in sizes] == [True] * ranks, "not a guest's 1 GiB"


MEMORY = ("-np", 1, "head", "-n1", "/proc/meminfo")


def test_every_program_of_a_line_is_in_the_guest(quick_guest, prefix, tmp_path):
    mpirun = own.launcher_of(prefix)
    options = ["-genvnone"] if kinds.identify(mpirun) in (kinds.HYDRA, kinds.INTEL) else []
    command = quick_guest.command("mpirun", *options, *MEMORY, ":", *MEMORY)
    assert_in_guests(run(command, tmp_path, quick_guest.environment(OSVHPC_MPIRUN=mpirun)), 2)


def in_a_job(kind, folder, prefix, *words, vm=""):
    command = kind.command("job", *words, vm=vm)
    command.insert(command.index("job") + 1, "run")
    return run(command, folder, kind.environment(PATH=f"{prefix}/bin:{os.environ['PATH']}"))


@pytest.mark.parametrize("vm", ["", "vms_per_node=2"])
def test_a_job_catches_another_mpirun(quick_guest, prefix, tmp_path, vm):
    words = ("mpirun", *MEMORY, ":", *MEMORY)
    assert_in_guests(in_a_job(quick_guest, tmp_path, prefix, *words, vm=vm), 2)


def test_a_job_lets_no_mpirun_past_it(quick_guest, prefix, tmp_path):
    mpirun = own.launcher_of(prefix)
    assert_in_guests(in_a_job(quick_guest, tmp_path, prefix, mpirun, *MEMORY), 1)
