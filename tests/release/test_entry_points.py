"""Scripts that the release left behind name Python modules and commands. They must go on working
after an upgrade in place, since nobody writes them again."""

import getpass
import json
import os
import re
import socket
from pathlib import Path

import pytest

from tests.release.installation import output_of
from tests.vm.harness import lines

# Keeps its arguments and the job's script, as a queue does.
QUEUE = """\
#!/bin/sh
printf '%s\\n' "$@" >"$0.arguments"
for script; do :; done
cp "$script" "$0.script" && echo 21
"""
JOB = """\
#!/bin/sh
#PBS -N größe
echo "$1 in $PWD"
mpirun -np 2 {program} sum
exit 3
"""


@pytest.fixture
def queue(installed, tmp_path, monkeypatch):
    (folder := tmp_path / "queue").mkdir()
    for name in ("qsub", "sbatch"):
        (folder / name).write_text(QUEUE)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder


def hook_request(queue, command):
    """The word by which a job tells the hooks what it needs."""
    return re.search(r"osvhpc1-[\w-]+", (queue / f"{command}.arguments").read_text())[0]


def assert_ran_in_osv(installed, count):
    jobs = json.loads(installed("osvhpc", "ps", "--all", "--json"))
    kinds = [[guest["kind"].split()[0] for guest in job["guests"]] for job in jobs]
    assert kinds == [["OSv"]] * count


def test_shims(installed, with_osv, queue, programs):
    shims = Path(installed("osvhpc", "shims").strip())
    installed.upgrade()
    words = ("-np", 2, programs / "ranks", "sum")
    bare = lines(output_of("mpirun", *words))
    path = f"{shims}:{os.environ['PATH']}"  # first, so that a shim must not take itself for MPI's
    for name in ("mpirun", "mpiexec"):
        assert lines(output_of(name, *words, PATH=path)) == bare
    assert_ran_in_osv(installed, 2)
    Path("job.sh").write_text("true\n")
    assert output_of("qsub", "-vm", "ram=128M", "job.sh", PATH=path) == "21\n"
    assert hook_request(queue, "qsub")
    assert installed("osvhpc", "shims") == f"{shims}\n"


def test_scripts_that_pip_installed(installed, tmp_path):
    """An editable installation keeps them when its checkout is updated."""
    scripts = {name: (installed.bin / name).read_bytes() for name in ("osvhpc", "vmgr", "vsub")}
    installed.upgrade()
    for name, script in scripts.items():
        (tmp_path / name).write_bytes(script)
        assert installed("python", tmp_path / name, "--help") == installed(name, "--help")


@pytest.mark.parametrize("command", ["qsub", "sbatch"])
def test_a_job_that_waited_in_the_queue(installed, with_osv, queue, programs, command):
    Path("job.sh").write_text(JOB.format(program=programs / "ranks"))
    system, host, here = (
        {"qsub": "torque", "sbatch": "slurm"}[command],
        socket.gethostname(),
        Path.cwd(),
    )
    words = ("-d", here, "-l", "nodes=1:ppn=2", "-vm", "ram=256M,vcpu_pinning=off", "job.sh", "a b")
    assert installed("vsub", *words, OSVHPC_BATCH=system).strip() == "21"
    Path("job.sh").unlink()
    installed.upgrade()
    Path("nodes").write_text(f"{host}\n{host}\n")
    job = str(os.getpid())
    torque = {"PBS_JOBID": job, "PBS_NODEFILE": here / "nodes"}
    slurm = {"SLURM_JOB_ID": job, "SLURM_JOB_NODELIST": host, "SLURM_TASKS_PER_NODE": 2}
    env = torque if command == "qsub" else slurm
    first, *ranks = output_of("sh", queue / f"{command}.script", status=3, **env).splitlines()
    assert first == f"a b in {here}"
    assert sorted(ranks) == lines(output_of("mpirun", "-np", 2, programs / "ranks", "sum"))
    assert_ran_in_osv(installed, 1)


def test_a_queued_job_without_guests(installed, queue):
    Path("job.sh").write_text('#!/bin/sh\necho "$PBS_JOBID"; cat "$PBS_NODEFILE"\n')
    installed("vsub", "job.sh", OSVHPC_BATCH="slurm")
    installed.upgrade()
    env = {"SLURM_JOB_ID": 21, "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_TASKS_PER_NODE": "1(x2)"}
    assert output_of("sh", queue / "sbatch.script", **env).split() == ["21", "n1", "n2"]


@pytest.fixture
def request_word(installed, queue, tmp_path):
    """From a job that the release submitted, at a site whose hooks keep records in tmp_path."""
    (tmp_path / "site.yaml").write_text(f"site: {{hook_folder: {tmp_path / 'records'}}}")
    Path("job.sh").write_text("true\n")
    installed("vsub", "-vm", "ram=128M", "job.sh", OSVHPC_BATCH="torque")
    return hook_request(queue, "qsub")


def hook(*words, **env):
    """A hook always exits with 0, so a failure shows only in what it prints."""
    command = ("env", "-i", *(f"{name}={value}" for name, value in env.items()), *words)
    assert output_of("sh", "-c", '"$@" 2>&1', "sh", *command) == ""


def prepared(tmp_path):
    records = {path.parent.name: path for path in tmp_path.glob("records/*/prepared.json")}
    assert not [path for path in records.values() if "error" in json.loads(path.read_bytes())]
    return sorted(records)


def test_torques_hooks(installed, request_word, tmp_path):
    (folder := tmp_path / "mom_priv").mkdir()
    (folder / "prologue").write_text(own := f'#!/bin/sh\necho "$1" >>{tmp_path}/seen\n')
    (folder / "prologue").chmod(0o755)
    installed("osvhpc", "hook", "install", "torque", "--at", folder)

    def call(name, job):
        session = ["1"] * name.startswith("epilogue")
        words = (getpass.getuser(), "group", "name", *session, f"other={request_word}", "batch")
        hook(folder / name, job, *words)

    call("prologue", "1.head")
    installed.upgrade()
    call("prologue", "2.head")
    call("prologue.parallel", "3.head")
    assert prepared(tmp_path) == ["1.head", "2.head", "3.head"]
    call("epilogue", "1.head")
    call("epilogue.parallel", "3.head")
    assert prepared(tmp_path) == ["2.head"]
    assert (tmp_path / "seen").read_text().split() == ["1.head", "2.head"]
    installed("osvhpc", "hook", "uninstall", "torque", "--at", folder)
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"prologue": own}


def test_slurms_hooks(installed, request_word, tmp_path):
    (config := Path("slurm.conf")).write_text(own := "ClusterName=a\nProlog=/bin/true\n")
    installed("osvhpc", "hook", "install", "slurm", "--at", config)
    scripts = dict(re.findall(r'^(Prolog|Epilog)="(.*)"', config.read_text(), re.M))

    def call(key, job):
        facts = {"SLURM_JOB_USER": getpass.getuser(), "SLURM_JOB_COMMENT": request_word}
        hook(scripts[key], SLURM_JOB_ID=job, **facts)

    call("Prolog", 1)
    installed.upgrade()
    call("Prolog", 2)
    assert prepared(tmp_path) == ["1", "2"]
    call("Epilog", 1)
    assert prepared(tmp_path) == ["2"]
    installed("osvhpc", "hook", "uninstall", "slurm", "--at", config)
    assert config.read_text() == own
    assert not any(map(os.path.exists, scripts.values()))
