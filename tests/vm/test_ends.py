"""A job ends as on bare metal: handlers run, the status is the launcher's, and its time counts."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from tests.vm.harness import OSVHPC, PATIENCE, SLOWNESS, Job, processes_under, run, wait_until

# mpirun gives ranks twice this many seconds between its own SIGTERM and their SIGKILL.
SLOW_KILL = {"OMPI_MCA_odls_base_sigkill_timeout": str(2 * SLOWNESS)}
long = pytest.mark.long


def terminate_all(folder):
    """As a batch system does at the end of the wall time."""
    for pid in sorted(processes_under(folder)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def results(folder):
    return {path.name: path.read_text() for path in folder.glob("result-*")}


def record(folder):
    listing = subprocess.check_output([*OSVHPC, "ps", "--all", "--json"], timeout=PATIENCE)
    return [job for job in json.loads(listing) if job["cwd"] == str(folder)][-1]


def assert_nothing_is_left(folder):
    wait_until(lambda: not processes_under(folder))
    assert not list(folder.glob("osvhpc-*/*"))


@pytest.fixture(scope="module")
def bare(programs, tmp_path_factory):
    """The status and the files of two ranks that are terminated on bare metal."""
    folder = tmp_path_factory.mktemp("bare")
    words = ["mpirun", "-np", "2", programs / "terminated"]
    with subprocess.Popen(words, cwd=folder, env=os.environ | SLOW_KILL) as mpirun:
        wait_until(lambda: len(list(folder.glob("ready-*"))) == 2)
        terminate_all(folder)
    assert [text.count("\n") for text in results(folder).values()] == [5000, 5000]
    return mpirun.returncode, results(folder)


def test_handlers_finish_in_a_one_shot_job(quick_guest, programs, bare, tmp_path):
    with Job(quick_guest, tmp_path, "-np", 2, programs / "terminated", **SLOW_KILL) as job:
        job.await_files("ready-0", "ready-1")
        terminate_all(tmp_path)
        status, _, stderr = job.finish()
        assert (status, results(tmp_path)) == bare, stderr
        assert_nothing_is_left(tmp_path)
    assert (record(tmp_path)["state"], record(tmp_path)["status"]) == ("ended", status)


@pytest.mark.parametrize(
    ("vm", "whom"),
    [
        ("", "all"),
        pytest.param("", "leader", marks=long),
        pytest.param("vms_per_node=2", "all", marks=long),
    ],
)
def test_handlers_finish_though_the_script_dies(quick_guest, programs, bare, tmp_path, vm, whom):
    words = ("sh", "-c", 'mpirun -np 2 "$0"; echo went on', programs / "terminated")
    with Job(quick_guest, tmp_path, *words, verb="job run", vm=vm, **SLOW_KILL) as job:
        job.await_files("ready-0", "ready-1")
        terminate_all(tmp_path) if whom == "all" else job.process.terminate()
        status, stdout, stderr = job.finish()
        assert (status, stdout, results(tmp_path)) == (143, b"", bare[1]), stderr
        assert_nothing_is_left(tmp_path)
    assert (record(tmp_path)["state"], record(tmp_path)["status"]) == ("ended", 143)


@pytest.mark.parametrize("whom", ["all", pytest.param("agent", marks=long)])
def test_a_handler_decides_the_status(osv, programs, bare, tmp_path, whom):
    with Job(osv, tmp_path, programs / "terminated", verb="exec") as job:
        job.await_files("ready-0")
        terminate_all(tmp_path) if whom == "all" else os.kill(job.agent, signal.SIGTERM)
        assert job.finish() == (0, b"", "")
    assert results(tmp_path) == {"result-0": bare[1]["result-0"]}


@long
def test_a_handler_outlives_a_wrapper_shell(osv, programs, bare, tmp_path):
    wrapper = ["sh", "-c", '"$@"; true', "sh", *osv.command("exec", programs / "terminated")]
    env = osv.environment(OSVHPC_RUN_DIR=str(tmp_path), **SLOW_KILL)
    with subprocess.Popen(["mpirun", "-np", "2", *wrapper], cwd=tmp_path, env=env):
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        terminate_all(tmp_path)
    assert_nothing_is_left(tmp_path)
    assert results(tmp_path) == bare[1]


@pytest.mark.parametrize("whom", ["all", pytest.param("leader", marks=long)])
def test_a_script_gets_one_sigterm(osv, tmp_path, whom):
    code = """if True:
        import pathlib, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        pathlib.Path("ready").touch()
        print(signal.sigwait([signal.SIGTERM]) == 15, signal.sigtimedwait([signal.SIGTERM], 0.5))
    """
    with Job(osv, tmp_path, sys.executable, "-c", code, verb="job run") as job:
        job.await_files("ready")
        terminate_all(tmp_path) if whom == "all" else job.process.terminate()
        assert job.finish() == (0, b"True None\n", "")


@pytest.mark.parametrize("verb", ["exec", "job run", pytest.param("mpirun", marks=long)])
def test_sigterm_ends_a_boot(osv, tmp_path, verb):
    (qemu := tmp_path / "qemu").write_text('#!/bin/sh\nexec qemu-system-x86_64 -S "$@"\n')
    qemu.chmod(0o755)
    settings = {"OSVHPC_QEMU": str(qemu), "OSVHPC_BOOT_TIMEOUT": str(2 * PATIENCE)}
    with Job(osv, folder := tmp_path / "job", "true", verb=verb, **settings) as job:
        wait_until(lambda: any("virtserial" in each for each in processes_under(folder).values()))
        job.process.terminate()
        assert job.finish()[0] == {"exec": -signal.SIGTERM, "job run": 143, "mpirun": 1}[verb]
        assert_nothing_is_left(folder)


@pytest.mark.parametrize("persistent", [False, pytest.param(True, marks=long)])
@pytest.mark.parametrize("guest", ["is suspended", pytest.param("has not answered", marks=long)])
def test_sigterm_ends_a_rank_that_cannot_run(osv, programs, tmp_path, guest, persistent):
    program = programs / "terminated"
    words = osv.command("exec", program) if persistent else [program]
    with Job(osv, tmp_path, *words, verb="job run" if persistent else "exec", vm="ram=128M") as job:
        job.await_files("ready-0")
        if guest == "is suspended":
            subprocess.run([*OSVHPC, "suspend", record(tmp_path)["id"]], check=True)
        else:
            os.kill(job.pid_of("qemu-system"), signal.SIGSTOP)
        job.process.terminate()
        status, _, stderr = job.finish()
        assert (status, guest in stderr) == (143 if persistent else -signal.SIGTERM, True), stderr
        assert_nothing_is_left(tmp_path)
    assert record(tmp_path)["status"] == 143


def test_the_record_has_the_launchers_status(osv, programs, tmp_path):
    words = ("-np", 2, programs / "terminated", "crash")
    expected = run(["mpirun", *words], tmp_path).status
    assert run(osv.command("mpirun", *words), tmp_path, osv.environment()).status == expected
    assert record(tmp_path)["status"] == expected == 128 + signal.SIGSEGV
    report = subprocess.run([*OSVHPC, "report", record(tmp_path)["id"], "-o", tmp_path / "page"])
    assert (report.returncode, "status 139" in (tmp_path / "page").read_text()) == (0, True)


@pytest.mark.parametrize("verb", ["exec", "mpirun", pytest.param("job run", marks=long)])
def test_the_guests_cpu_time_is_the_jobs(osv, tmp_path, verb):
    def children():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    work = ["factor", 1000000000000037 * 10000000000037]
    words = {"exec": [], "mpirun": ["-np", 1], "job run": ["mpirun", "-np", 1]}[verb]
    before = children()
    assert run(osv.command(verb, *words, *work), tmp_path, osv.environment()).status == 0
    counted = children() - before
    assert counted > record(tmp_path)["guests"][0]["cpu_seconds"] > 0


@pytest.mark.parametrize(
    "options",
    [
        "--path /absent:{bin} --index-argv-by-rank name",
        pytest.param("-x PATH={bin} name", marks=long),
        pytest.param("--wdir {bin} name", marks=long),
    ],
)
def test_programs_are_found_and_named_as_by_mpirun(osv, tmp_path, options):
    (folder := tmp_path / "bin").mkdir()
    shutil.copy("/bin/cat", folder / "name")
    words = ["-np", 1, *options.format(bin=folder).split(), "/absent"]
    expected = run(["mpirun", "-q", *words], tmp_path)
    assert b"/absent: No such file" in expected.stderr  # after its own name
    assert run(osv.command("mpirun", "-q", *words), tmp_path, osv.environment()) == expected


@pytest.mark.parametrize("verb", ["mpirun", "job run"])
def test_notices_stay_out_of_the_ranks_output(osv, programs, tmp_path, verb):
    options = ("--output-filename", "out", "--merge-stderr-to-stdout", "--tag-output")
    words = ("-np", 1, *options, programs / "tracer", "echo", "on Linux")

    def files(outcome):
        return {name: data for name, (_, data) in outcome.files.items()}

    (tmp_path / "bare").mkdir()
    (tmp_path / "guest").mkdir()
    expected = run(["mpirun", *words], tmp_path / "bare")
    command = [*OSVHPC, *verb.split(), *(["mpirun"] if verb == "job run" else []), *words]
    guest = run(command, tmp_path / "guest", osv.environment())
    assert (guest.status, guest.stdout, files(guest)) == (0, expected.stdout, files(expected))
    assert guest.stderr.startswith(b"osvhpc: ")


def test_xterm_is_refused(osv, tmp_path):
    result = run(osv.command("mpirun", "--xterm", "0", "true"), tmp_path, osv.environment())
    assert (result.status, b"--xterm" in result.stderr) == (2, True)
