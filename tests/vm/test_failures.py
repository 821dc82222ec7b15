"""Whatever goes wrong, the status tells, the message explains, and no guest is left."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.vm.harness import Job, lines, processes_under, run, wait_until

PROMISED_SECONDS = 5


def waiting_job(kind, programs, folder):
    job = Job(kind, folder, "-np", 2, programs / "ranks", "wait")
    job.await_files("ready-0", "ready-1")
    return job


def assert_names_its_log(stderr, stage):
    assert f"guest on {socket.gethostname()} failed at {stage}" in stderr
    assert Path(re.search("the console log is (.*)", stderr)[1]).is_file()


@pytest.mark.parametrize("how", ["ctrl-c", "kill-mpirun", "kill-agent"])
def test_no_guest_outlives_its_job(quick_guest, programs, tmp_path, how):
    with waiting_job(quick_guest, programs, tmp_path) as job:
        assert job.pid_of("qemu-system")
        if how == "ctrl-c":
            os.killpg(job.process.pid, signal.SIGINT)
        else:
            os.kill(job.agent if how == "kill-agent" else job.process.pid, signal.SIGKILL)
        wait_until(lambda: not processes_under(tmp_path), PROMISED_SECONDS)
        status, _, stderr = job.finish()
    assert status == 125 if how == "kill-agent" else status != 0
    assert "Traceback" not in stderr


def test_ctrl_c_during_boot(any_guest, programs, tmp_path):
    with Job(any_guest, tmp_path, programs / "signals", "await", verb="exec") as job:
        wait_until(
            lambda: any("qemu-system" in line for line in processes_under(tmp_path).values())
        )
        os.killpg(job.process.pid, signal.SIGINT)
        wait_until(lambda: not processes_under(tmp_path), PROMISED_SECONDS)
        assert job.finish() == (-signal.SIGINT, b"", "")
    assert not list(tmp_path.glob("osvhpc-*/job-*"))


def test_a_killed_guest_is_a_failure(quick_guest, programs, tmp_path):
    with waiting_job(quick_guest, programs, tmp_path) as job:
        os.kill(job.pid_of("qemu-system"), signal.SIGKILL)
        status, _, stderr = job.finish()
    assert status == 125
    assert_names_its_log(stderr, "run")


def test_a_guest_that_never_boots(quick_guest, tmp_path):
    (qemu := tmp_path / "qemu").write_text('#!/bin/sh\nexec qemu-system-x86_64 -S "$@"\n')
    qemu.chmod(0o755)
    env = quick_guest.environment(OSVHPC_QEMU=str(qemu), OSVHPC_BOOT_TIMEOUT="1")
    result = run(quick_guest.command("mpirun", "-np", 2, "true"), tmp_path, env)
    assert result.status == 125
    assert_names_its_log(result.stderr.decode(), "boot")


@pytest.mark.parametrize(("crashes", "status", "output"), [(1, 0, b"up\n"), (2, 125, b"")])
def test_a_boot_in_which_qemu_crashes_is_tried_twice(
    quick_guest, tmp_path, crashes, status, output
):
    (qemu := tmp_path / "qemu").write_text(
        f"""#!/bin/sh
        case "$*" in *virtserialport*)
            echo >>"$0.boots"
            [ $(wc -l <"$0.boots") -gt {crashes} ] || {{ ulimit -c 0; kill -SEGV $$; }}
        esac
        exec qemu-system-x86_64 "$@"
        """
    )
    qemu.chmod(0o755)
    env = quick_guest.environment(OSVHPC_QEMU=str(qemu))
    result = run(quick_guest.command("exec", "echo", "up"), tmp_path, env)
    assert (result.status, result.stdout) == (status, output)
    assert result.stderr.count(b"booting it again") == 1


def test_a_guest_out_of_memory(osv, tmp_path):
    command = osv.command("exec", "tail", "/dev/zero", vm="ram=96M")
    result = run(command, tmp_path, osv.environment())
    assert result.status == 125
    assert_names_its_log(result.stderr.decode(), "run")
    assert b"--vm ram=" in result.stderr


def test_two_jobs_do_not_touch_each_other(osv, programs, tmp_path):
    expected = run(["mpirun", "-np", 2, programs / "ranks", "sum"], tmp_path)
    shared = {"OSVHPC_RUN_DIR": str(tmp_path)}
    words = ("-np", 2, programs / "ranks", "wait")
    with (
        Job(osv, tmp_path / "one", *words, **shared) as first,
        Job(osv, tmp_path / "two", *words, **shared) as second,
    ):
        for job in (first, second):
            job.await_files("ready-0", "ready-1")
        first.process.kill()
        wait_until(lambda: len(list(tmp_path.glob("osvhpc-*/job-*"))) == 1)
        status, stdout, _ = second.finish()
    assert (status, lines(stdout)) == (0, lines(expected.stdout))


def test_a_call_that_cannot_be_served_ends_the_job(osv, programs, tmp_path):
    result = run(
        osv.command("mpirun", "-np", 2, programs / "ranks", "hidden-ptrace"),
        tmp_path,
        osv.environment(),
    )
    assert result.status == 125
    assert re.search(rb"called ptrace .*\n.*--guest linux", result.stderr)


@pytest.mark.parametrize(("program", "status"), [("./absent", 127), ("/etc/passwd", 126)])
def test_a_program_that_cannot_start(quick_guest, tmp_path, program, status):
    result = run(quick_guest.command("exec", program), tmp_path, quick_guest.environment())
    assert (result.status, result.stdout) == (status, b"")
    assert program.encode() in result.stderr


def test_output_that_cannot_be_written_is_a_failure(quick_guest, tmp_path):
    redirected = ("sh", "-c", 'exec "$@" >/dev/full', "sh")
    result = run(
        [*redirected, *quick_guest.command("exec", "seq", 10)], tmp_path, quick_guest.environment()
    )
    assert (result.status, result.stderr) == (1, b"seq: write error: No space left on device\n")
