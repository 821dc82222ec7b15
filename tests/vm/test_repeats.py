"""A command that is run again finds its guest booted, and must not be able to tell."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from tests.vm.harness import Job, lines, processes_under, run

LOADED = "\0-incoming\0f"  # fd: or file:


@pytest.fixture
def again(osv, programs, tmp_path):
    """After two runs of a command, a function that runs it and says if its guest was loaded."""

    def once():
        with Job(osv, tmp_path, "-np", 2, programs / "ranks", "wait", vm="ram=200M") as job:
            job.await_files("ready-0", "ready-1")
            loaded = LOADED in processes_under(tmp_path)[job.pid_of("qemu-system")]
            assert job.finish()[::2] == (0, "")
        return loaded

    for state in states():
        state.unlink()
    assert [once(), once()] == [False, False]
    return once


def states():
    return list(Path(os.environ["OSVHPC_HOME"]).glob("cache/booted/[!.]*"))


def test_a_saved_guest_serves_each_jobs_own_secret(again):
    assert [again(), again()] == [True, True]


def test_a_damaged_saved_guest_is_booted_and_saved_anew(again):
    (state,) = states()
    os.truncate(state, state.stat().st_size // 2)
    assert [again(), again()] == [False, True]


def test_a_saved_guest_has_new_randomness_and_the_date(osv, tmp_path):
    def printed(*words):
        command = osv.command("mpirun", "-np", 1, *words, vm="ram=200M")
        return run(command, tmp_path, osv.environment()).stdout

    assert len({printed("shuf", "-n1", "-i0-999999999999") for _ in range(4)}) == 4
    for _ in range(3):
        before = time.time()
        assert before < float(printed("date", "+%s.%N")) < time.time()


def test_no_reply_is_lost_when_a_proxy_is_too_slow_for_its_ring(osv, tmp_path):
    words = ("-np", 1, "du", "-sb", "/usr/include/linux")
    bare = run(["mpirun", *words], tmp_path)
    with Job(osv, tmp_path, *words) as job:
        while job.process.poll() is None:
            for pid, line in processes_under(tmp_path).items():
                for number in (signal.SIGSTOP, signal.SIGCONT) * line.startswith("osvhpc-proxy"):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)
                    time.sleep(0.002)
        status, stdout, _ = job.finish()
    assert (status, lines(stdout)) == (0, lines(bare.stdout))


def test_later_ranks_start_without_python_and_are_told_the_same(osv, tmp_path):
    script = "echo $0; pwd; umask; ulimit -n; : >ready; until [ -e go ]; do sleep 0.1; done"
    words = ("-np", 1, "sh", "-c", script)
    with Job(osv, tmp_path, *words) as job:  # if there is no starter yet, this leaves one
        first = job.finish()
    with Job(osv, tmp_path, *words) as job:
        job.await_files("ready")
        proxies = [x for x in processes_under(tmp_path).values() if x.startswith("osvhpc-proxy")]
        assert job.finish() == first
    assert (first[0], lines(first[1])) == (0, lines(run(["mpirun", *words], tmp_path).stdout))
    assert {"agent_child=" in line for line in proxies} == {False}  # Python gives that option
