"""What `ps`, `console` and `gc` say of real guests."""

import json
import os
import signal
import subprocess
from pathlib import Path

from osvhpc.bench import telemetry
from tests.guests import OSV_KINDS, usable
from tests.vm.harness import OSVHPC, PATIENCE, Job, wait_until

MIB = 1 << 20


def ask(job, *words):
    env = os.environ | {"OSVHPC_RUN_DIR": str(job.folder)}
    command = [*OSVHPC, *words]
    return subprocess.check_output(command, env=env, text=True, timeout=PATIENCE)


def listed(job, *words):
    found = json.loads(ask(job, "ps", "--json", *words))
    return next((each for each in found if each["cwd"] == str(job.folder)), None)


def test_a_rank_is_counted_while_it_runs_and_at_its_end(quick_guest, programs, tmp_path):
    with Job(quick_guest, tmp_path, programs / "busy", verb="exec") as job:
        job.await_files("ready")
        live = wait_until(lambda: (now := listed(job))["guests"][0]["ranks"] and now)
        (guest,), (rank,) = live["guests"], live["guests"][0]["ranks"]
        assert live["state"] == "running"
        assert (rank["program"], rank["rank"], rank["running"]) == ("busy", "0", True)
        assert rank["cpu_seconds"] > 0.2
        assert guest["memory_bytes"] > 32 * MIB <= rank["memory_bytes"]
        assert 0 < guest["ram_free_bytes"] < guest["ram_bytes"] - 32 * MIB
        assert rank["written_bytes"] == MIB
        assert rank["sent_bytes"] == rank["received_bytes"] == 50_000
        assert job.finish() == (3, b"", "")
        assert not listed(job)
        ended = listed(job, "--all")
    (last,) = ended["guests"]
    assert (ended["state"], ended["status"]) == ("ended", 3)
    assert set(last["phases"]) == {"compose", "boot", "start", "run"}
    assert last["cpu_seconds"] > guest["cpu_seconds"] > 0
    assert last["ranks"][0]["written_bytes"] == 2 * MIB  # the second came after the last sample


def test_totals_and_cached_disks_outlast_a_suspension(programs, tmp_path, guest_home):
    words, vm = ("-n", 2, programs / "ranks", "wait"), "ram=256M,vms_per_node=2"
    with Job(usable(OSV_KINDS[0]), tmp_path, *words, vm=vm, OSVHPC_SAMPLE_INTERVAL="0.2") as job:
        job.await_files("ready-0", "ready-1")
        before = listed(job)
        assert before["id"] not in ask(job, "gc")  # which clears what other tests' jobs left
        ask(job, "suspend", before["id"])
        asleep = listed(job)
        for path in (cached := [path for path in guest_home.glob("cache/*/*") if path.is_file()]):
            os.utime(path, (0, 0))
        wait_until(lambda: any(path.stat().st_mtime for path in cached), 30)
        assert ask(job, "gc") == ""
        ask(job, "resume", before["id"])
        awake = listed(job)
        assert job.finish()[0] == 0
        ended = listed(job, "--all")
    assert (asleep["state"], awake["state"]) == ("suspended", "running")
    assert "memory_bytes" not in asleep["guests"][0]
    used = [each["guests"][0]["cpu_seconds"] for each in (before, asleep, awake, ended)]
    assert used == sorted(set(used))
    for number, guest in enumerate(ended["guests"]):
        (rank,) = guest["ranks"]
        assert rank["rank"] == str(number)
        assert guest["sent_bytes"] > rank["sent_bytes"] >= 4 * MIB
        assert guest["disk_read_bytes"] > 0


def test_a_killed_agent_ends_the_console_and_is_swept_up(programs, tmp_path, guest_home):
    with Job(usable(OSV_KINDS[0]), tmp_path, programs / "busy", verb="exec") as job:
        job.await_files("ready")
        name, folder = listed(job)["id"], job.private_folder
        assert "OSv v" in ask(job, "console", name)
        command = [*OSVHPC, "console", "--follow", name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
            assert any("OSv v" in line for line in following.stdout)
            agent = job.agent
            children = Path(f"/proc/{agent}/task/{agent}/children").read_text().split()
            for pid in (int(children[0]), agent):  # its janitor first, as in a node's crash
                os.kill(pid, signal.SIGKILL)
            assert following.wait(PATIENCE) == 0
        assert job.finish()[0] == 125
        assert not listed(job)
        assert listed(job, "--all")["state"] == "lost"
        (record,) = guest_home.glob(f"jobs/{name}/agents/*")
        assert {f"removed {folder}", f"removed {record}"} <= set(ask(job, "gc").splitlines())
        assert not folder.exists()


def test_the_cost_of_a_sample_can_be_measured(monkeypatch):
    for name, value in usable(OSV_KINDS[0]).env.items():
        monkeypatch.setenv(name, value)
    cost = telemetry.measure("osv", seconds=2)
    assert cost.samples > 0
    assert cost.job_cpu_seconds > 0
    assert cost.share == cost.sample_cpu_seconds / cost.job_cpu_seconds
