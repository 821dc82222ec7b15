"""`osvhpc debug`, with the real gdb on real guests."""

import os
import re
import signal
import subprocess

import pytest

from tests.debug.subject import build, needs_gdb
from tests.vm.harness import OSVHPC, PATIENCE, Job, wait_until
from tests.vm.test_telemetry import listed

pytestmark = needs_gdb


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return build(tmp_path_factory.mktemp("subject"))


def debug(job, *words, status=0):
    env = os.environ | {"OSVHPC_RUN_DIR": str(job.folder)}
    command = [*OSVHPC, "debug", job.id, *words]
    done = subprocess.run(command, env=env, text=True, capture_output=True, timeout=PATIENCE)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def gdb(job, *commands, rank="0"):
    return debug(job, rank, *(f"--ex={command}" for command in commands))


def test_stacks_breakpoints_and_changes(quick_guest, subject, tmp_path):
    with Job(quick_guest, tmp_path, "-n", 2, "--oversubscribe", subject) as job:
        job.await_files("ready-0", "ready-1")
        job.id = listed(job)["id"]
        _, first, second = debug(job).split("== rank ")
        for number, stacks in enumerate((first, second)):
            assert stacks.startswith(f"{number}, process ")
            assert re.search(
                r"^Thread 1 .* in main \(.*^Thread 2 .* in stuck_reading ", stacks, re.M | re.S
            )
        assert "has no running rank '7'" in debug(job, "7", status=2)
        assert "give RANK" in debug(job, "--gdb", status=2)

        output = gdb(
            job,
            *("break one_round", "continue", "print rounds == number", "print share", "delete"),
            *("finish", "print $rax - rounds", "next", "print one_round(40, 0) + 1"),
            *("print *(int *)8", "set var status = 0", "break one_round"),
        )
        values = re.findall(r"^\$\d+ = (.*)", output, re.M)
        assert values == ["1", "0.5", "1", "42"], output
        assert "Cannot access memory at address 0x8" in output
        gdb(job, "set var status = 0", rank="1")
        assert job.finish() == (0, b"", "")
    assert "is not running" in debug(job, status=125)


@pytest.mark.long
def test_a_wrappers_child_outlives_one_gdb_and_ends_in_another(quick_guest, subject, tmp_path):
    os.mkfifo(last := tmp_path / "last")
    script = f'"$0" spin; status=$?; read word <{last}; exit $status'
    with Job(quick_guest, tmp_path / "work", "sh", "-c", script, subject, verb="exec") as job:
        job.await_files("ready-0")
        job.id = listed(job)["id"]
        stacks = debug(job, "0")
        (child,) = re.findall(r"process (\d+) \(subject\)", stacks)
        assert " spinning (" in stacks.partition(" (sh) ")[2]
        commands = ("break one_round if number < 0", "shell touch attached", "continue")
        command = [*OSVHPC, "debug", job.id, f"--process={child}"]
        options = {"env": os.environ | {"OSVHPC_RUN_DIR": str(job.folder)}, "cwd": job.folder}
        with subprocess.Popen([*command, *(f"--ex={c}" for c in commands)], **options) as first:
            job.await_files("attached")
            assert "is being debugged" in debug(job, f"--process={child}", status=1)
            first.send_signal(signal.SIGKILL)
        wait_until(lambda: not subprocess.run(command, capture_output=True, **options).returncode)
        ending = (f"--ex=shell touch {job.folder}/go", "--ex=continue")
        assert "exited with code 03" in debug(job, f"--process={child}", *ending)
        last.write_text("word\n")
        assert job.finish() == (3, b"", "")
