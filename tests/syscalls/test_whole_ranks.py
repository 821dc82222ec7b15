"""What needs a process of its own: signals from outside, a flood of them, and its end."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.vm import composing
from tests.vm.harness import Job, run, wait_until

PROGRAMS = Path(__file__).parent / "programs"
# The rank proxy obeys these itself.
STOPPING = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU}


def build(name, folder):
    command = ["cc", "-fPIE", "-pie", "-pthread", PROGRAMS / f"{name}.c", "-o", folder / name]
    subprocess.run(command, check=True)
    return folder / name


def test_every_signal_reaches_the_rank_and_the_last_ends_it(quick_guest, tmp_path):
    numbers = sorted(set(range(1, 65)) - STOPPING)
    with Job(quick_guest, tmp_path / "job", build("listener", tmp_path), verb="exec") as job:
        job.await_files("ready", "listening")
        for number in numbers:
            os.kill(job.process.pid, number)
            job.await_files(f"got-{number}")
        (job.folder / "unblock").touch()
        os.kill(job.process.pid, 32)
        status, output, errors = job.finish()
    assert (status, errors) == (-32, "")
    assert list(map(int, output.split())) == numbers


def test_a_fast_timer_leaves_the_rank_time_to_work_and_to_end(osv, tmp_path):
    with Job(osv, tmp_path / "job", build("flood", tmp_path), verb="exec") as job:
        job.await_files("worked")
        job.process.terminate()
        wait_until(lambda: job.process.poll() is not None)
        assert job.finish() == (-signal.SIGTERM, b"", "")


@pytest.mark.parametrize("status", [0, 9])
def test_a_program_without_glibc_has_the_status_that_main_returns(osv, tmp_path, status):
    program = build("returns", tmp_path)
    app = composing.folder(tmp_path / "app", files={"returns": program})
    image = composing.compose(osv, app, tmp_path / "app.img", "--run", f"/returns {status}")
    bare, guest = run([program, status], tmp_path / "app"), composing.osvhpc(osv, "run", image)
    assert (guest.returncode, guest.stdout) == (bare.status, bare.stdout) == (status, b"2 words")


def test_a_rank_has_the_name_of_the_link_that_started_it(osv, tmp_path):
    (tmp_path / "alias").symlink_to("/bin/cat")
    words = (tmp_path / "alias", "/proc/self/comm")
    guest = run(osv.command("exec", *words), tmp_path, osv.environment())
    assert guest.stdout == run(words, tmp_path).stdout == b"alias\n"


@pytest.mark.parametrize("name", ["EPOLLEXCLUSIVE", "F_SEAL_FUTURE_WRITE"])
def test_what_would_differ_from_linux_is_refused_by_name(osv, tmp_path, name):
    program = build("refused", tmp_path)
    assert run([program, name], tmp_path).status == 0
    guest = run(osv.command("exec", program, name), tmp_path, osv.environment())
    assert guest.status == 125
    assert name.encode() in guest.stderr


@pytest.mark.long
def test_ended_ranks_give_their_memory_back(osv, tmp_path):
    script = "for turn in $(seq 24); do mpirun -np 4 head -n2 /proc/meminfo; done"
    command = osv.command("job run", "sh", "-ec", script, vm="ram=512M")
    done = run(command, tmp_path, osv.environment())
    free_kib = [int(line.split()[1]) for line in done.stdout.splitlines() if b"Free" in line]
    assert len(free_kib) == 96, done.stderr
    assert max(free_kib[8:24]) - max(free_kib[-16:]) < 500  # 7 KiB for each rank in between
