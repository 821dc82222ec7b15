"""Jobs with a script, whose guests boot once, and jobs with several guests on this node."""

import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from osvhpc.core import places
from osvhpc.net.addresses import guest_name
from tests.guests import BUILTIN
from tests.vm.harness import OSVHPC, Job, lines, processes_under, run, wait_until


def job_run(kind, folder, script, *arguments, vm="", **env):
    words = [*OSVHPC, "job", "run", *kind.flags, "--vm", vm, "sh", "-ec", script, "sh", *arguments]
    return run(words, folder, kind.environment(**env))


def events(folder):
    """Those of the job that ran in FOLDER."""
    jobs = Path(places.jobs()).glob("*/job.json")
    (job,) = [path.parent for path in jobs if json.loads(path.read_text())["cwd"] == str(folder)]
    texts = [path.read_text() for path in job.glob("events/*")]
    return [json.loads(line) for text in texts for line in text.splitlines()]


def boots(folder):
    """The kinds of guest that the job in FOLDER booted."""
    return [event["kind"] for event in events(folder) if event.get("phase") == "boot"]


def bytes_through_switch(folder):
    ends = [event for event in events(folder) if event["event"] == "qemu-end"]
    return sum(event.get("received_bytes", 0) for event in ends)


def test_one_boot_serves_every_mpirun(quick_guest, programs, tmp_path):
    turns = 7 if quick_guest is BUILTIN else 17  # more ranks than ports, or than OSv's 31 starts
    script = f"""
        mpirun -np 2 "$1/ranks" sum
        {shutil.which("mpirun")} -np 2 "$1/objects"
        for turn in $(seq {turns}); do mpirun -np 2 echo "$turn"; done
        [ "$(mpirun -np 1 head -n1 /proc/meminfo | tr -dc 0-9)" -le 524288 ] || echo on the host
        exit 3
    """
    bare = run(["sh", "-ec", script, "sh", programs], tmp_path)
    guest = job_run(quick_guest, tmp_path, script, programs, vm="ram=512M")
    assert (guest.status, guest.stderr) == (3, b"")
    assert lines(guest.stdout + b"on the host\n") == lines(bare.stdout)
    assert len(boots(tmp_path)) == 1


def test_a_later_program_that_needs_linux_gets_it(osv, programs, tmp_path):
    script = 'mpirun -np 1 echo first; mpirun -np 1 "$0" echo second'
    words = [*OSVHPC, "job", "run", "sh", "-ec", script, programs / "tracer"]
    result = run(words, tmp_path, osv.environment())
    assert (result.status, result.stdout.split()) == (0, [b"first", b"second"])
    assert result.stderr.count(b"using a Linux guest") == 1
    assert [kind.split()[0] for kind in boots(tmp_path)] == ["OSv", "Linux"]


def test_open_mpi_sees_a_node_for_each_guest(quick_guest, programs, tmp_path):
    script = 'mpirun -np 2 uname -n; mpirun -np 2 "$1/ranks" sum'
    expected = run(["mpirun", "-np", 2, programs / "ranks", "sum"], tmp_path).stdout
    expected += "".join(f"{guest_name(socket.gethostname(), n)}\n" for n in (1, 2)).encode()
    result = job_run(
        quick_guest,
        tmp_path,
        script.replace("-np", "--map-by node -np"),
        programs,
        vm="vms_per_node=2",
    )
    assert (result.status, lines(result.stdout)) == (0, lines(expected)), result.stderr


@pytest.mark.parametrize(("vm", "transport"), [("", "vader"), ("unclot=false", "tcp")])
def test_ranks_of_one_daemon_in_two_guests(quick_guest, programs, tmp_path, vm, transport):
    """Unless the user declines, they share memory, so they need no TCP."""
    words = (programs / "ranks", "sum")
    ranks = quick_guest.command("exec", *words, vm=f"vms_per_node=2,ram=384M,{vm}")
    command = ["mpirun", "--mca", "btl", f"self,{transport}", "-np", 2, *ranks]
    result = run(command, tmp_path, quick_guest.environment())
    assert bool(bytes_through_switch(tmp_path)) == (transport == "tcp")
    assert lines(result.stdout) == lines(run(["mpirun", "-np", 2, *words], tmp_path).stdout)
    assert len(boots(tmp_path)) == 2


@pytest.mark.parametrize(
    ("vm", "options"),
    [
        ("vms_per_node=2,unclot=true,ram=256M", "--mca btl self,vader"),
        ("vms_per_node=2,fabric=host", ""),
        ("orted=guest", ""),
        ("orted=guest,vms_per_node=2", ""),
    ],
)
def test_other_ways_to_join_osv_ranks(osv, programs, tmp_path, vm, options):
    script = f'mpirun {options} -np 2 "$1/ranks" sum; mpirun {options} -np 2 "$1/ranks" exit'
    bare = run(["sh", "-ec", script, "sh", programs], tmp_path)
    guest = job_run(osv, tmp_path, script, programs, vm=vm)
    assert (guest.status, lines(guest.stdout)) == (7, lines(bare.stdout)), guest.stderr


def test_connections_that_are_reset_or_never_accepted_end(osv, programs, tmp_path):
    words = ("-np", 2, programs / "closing")
    command = osv.command("mpirun", *words, "100.64.", vm="vms_per_node=2")
    guest = run(command, tmp_path, osv.environment())
    bare = run(["mpirun", *words, "127."], tmp_path)
    assert guest.stdout == bare.stdout == b"30 ended\n" * 2


def test_a_daemon_in_the_guest_forwards_its_ranks_streams(osv, tmp_path):
    script = "echo given | mpirun --oversubscribe --tag-output -np 2 cat"
    guest = job_run(osv, tmp_path, script, vm="orted=guest")
    assert guest.stdout == run(["sh", "-c", script], tmp_path).stdout == b"[1,0]<stdout>:given\n"


@pytest.mark.parametrize("victim", ["qemu-system", "entry.py\0node", "job\0run"])
def test_a_fault_ends_the_whole_job(osv, tmp_path, victim):
    script = "touch ready; sleep 1000"
    with Job(osv, tmp_path, "sh", "-c", script, verb="job run") as job:
        job.await_files("ready")
        os.kill(job.pid_of(victim), signal.SIGKILL)
        if victim == "job\0run":  # a batch system ends the script
            wait_until(lambda: all("sleep" in line for line in processes_under(tmp_path).values()))
        else:
            status, _, stderr = job.finish()
            assert (status, f"on {socket.gethostname()}" in stderr) == (125, True)
            wait_until(lambda: not processes_under(tmp_path))
        wait_until(lambda: not list(tmp_path.glob("osvhpc-*/*")))
