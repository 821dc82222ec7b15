"""What each batch system's variables mean, and the commands that start a job's agents."""

import subprocess

import pytest

from osvhpc.batch import allocation, openpbs, remote_start
from tests.unit.test_planning import node, plan

HYBRID = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "n[1-2]",
    "SLURM_TASKS_PER_NODE": "8(x2)",
    "SLURM_JOB_CPUS_PER_NODE": "32(x2)",
    "SLURM_CPUS_PER_TASK": "4",
    "SLURM_TRES_PER_TASK": "cpu=4",
    "SLURM_MEM_PER_CPU": "1000",
    "SRUN_CPUS_PER_TASK": "4",
    "SLURM_CONF": "/etc/elsewhere.conf",
}


def program(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def bin_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    program(folder, "srun", "/usr/bin/env")
    monkeypatch.setenv("PATH", str(folder))
    return folder


def test_a_tasks_share_does_not_shape_the_agents_step(bin_folder):
    given = allocation.detect(HYBRID)
    assert allocation.cpus(given, HYBRID) == {"n1": 32, "n2": 32}
    (command,) = remote_start.commands(given, ["n2"], ["agent"], HYBRID)
    assert {"--whole", "--mem=0", "--nodes=2", "--ntasks=2"} <= {*command}
    seen = subprocess.check_output(command, env=HYBRID, text=True).split()
    assert {each.partition("=")[0] for each in seen} & {*HYBRID} == {"SLURM_JOB_ID", "SLURM_CONF"}


def test_a_heterogeneous_job_has_all_its_components_nodes(bin_folder):
    env = {"SLURM_JOB_ID": "7", "SLURM_HET_SIZE": "3"}
    for number, values in enumerate([("n9", "1", "2"), ("n[1,9]", "4(x2)", "4(x2)"), ("n1", 1, 1)]):
        names = ("JOB_NODELIST", "TASKS_PER_NODE", "JOB_CPUS_PER_NODE")
        env |= {f"SLURM_{n}_HET_GROUP_{number}": str(v) for n, v in zip(names, values, strict=True)}
    given = allocation.detect(env)
    assert given == ("slurm", "7", (("n9", 5), ("n1", 5)))
    assert allocation.cpus(given, env) == {"n9": 6, "n1": 5}
    first, second = remote_start.commands(given, ["n1"], ["agent"], env)
    assert {"--het-group=0", "--nodes=1"} <= {*first}
    assert {"--het-group=1", "--nodes=1", "--nodelist=n1"} <= {*second}


def test_an_openpbs_job(bin_folder, tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text("b.site\nb.site\na.site\nc.site\na.site\n")
    (tmp_path / "pbs.conf").write_text(f"PBS_SERVER=s\nPBS_EXEC={tmp_path}\n")
    monkeypatch.setenv("PBS_CONF_FILE", str(tmp_path / "pbs.conf"))
    monkeypatch.setenv("PATH", "/nowhere")
    program(bin_folder, "pbsdsh", "")
    program(bin_folder, "qstat", r"printf '    exec_host = b/0*8+a/0*\n\t4+c/1+a/1*4\n    x = 1\n'")
    env = {"PBS_JOBID": "3.s", "PBS_NODEFILE": str(tmp_path / "nodes"), "PBS_JOBDIR": "/home/a"}
    given = allocation.detect(env)
    assert given == ("openpbs", "3.s", (("b.site", 2), ("a.site", 2), ("c.site", 1)))
    assert allocation.cpus(given, env) == {"b.site": 8, "a.site": 8, "c.site": 1}
    commands = remote_start.commands(given, ["a.site", "c.site"], ["agent"], env)
    assert commands == [[f"{bin_folder}/pbsdsh", "-n", line, "--", "agent"] for line in "23"]
    program(bin_folder, "qstat", "exit 1")
    assert allocation.cpus(given, env) == {}


def test_slots_follow_from_openpbss_chunks():
    select = '2:ncpus=4:mpiprocs=2:note="a+b"+1:ncpus=2+ncpus=1:mpiprocs=0'
    assert openpbs.slots_by_host("a/0*4+b:15002/0*4+a/1*2+c/0", select) == {"a": 3, "b": 2}


@pytest.mark.parametrize(("slots", "shapes"), [(8, [(4, 64)] * 2), (1, [(1, 64)])])
def test_ranks_with_threads_get_all_of_a_large_node(slots, shapes):
    found = plan(slots, node(128), allocated=128)
    assert [(each.slots, each.vcpus) for each in found] == shapes
