"""Jobs from vsub on two real nodes, as an ordinary user, beside the same script on bare metal."""

import os
import pty
import subprocess

import pytest

from tests.batch.cluster import HOME, PATIENCE, Job, wait_for
from tests.vm.harness import lines

ODD = "a b,'c' \"d\" [e]"
RANKS = "/srv/programs/ranks"
QEMU = "qemu-system"
MEMORY = "head -n1 /proc/meminfo"


def bare(cluster, folder, *words):
    env = {"PBS_O_WORKDIR": str(cluster.inside(folder)), "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    return cluster.run(*words, cwd=folder, env=env).stdout


def guests(cluster):
    return [cluster.pids_of(QEMU, node) for node in cluster.nodes]


def in_guests(text):
    """How many ranks saw a guest's memory, and the other lines."""
    sizes = [int(line.split()[1]) for line in text.splitlines() if line.startswith("MemTotal")]
    others = [line for line in lines(text) if not line.startswith("MemTotal")]
    return sum(size <= 2**20 for size in sizes), others


def test_two_mpirun_lines_give_bare_metals_results(cluster):
    # Torque itself cannot copy a job's output to a path with a space.
    folder = cluster.run_folder(ODD.replace(" ", "_") if cluster.name == "torque" else ODD)
    (folder / ODD).symlink_to(RANKS)
    script = f"""#!/bin/bash
        #PBS -l nodes=2:ppn=2
        #PBS -vm ram=768M
        cd "$PBS_O_WORKDIR" || exit
        mpirun -np 4 "./$1" wait
        GIVEN=$1 perl -e 'system @ARGV' /usr/bin/mpirun -np 4 -x GIVEN "./$1" where "$1" </dev/null
        PATH=/usr/bin:/bin mpirun -np 4 {MEMORY}
        touch done; until [ -e leave ]; do sleep 0.2; done
        exit 3
    """
    job = cluster.submit(script, folder=folder, arguments=[ODD])
    job.await_files(*(f"ready-{rank}" for rank in range(4)))
    at_first = guests(cluster)
    (folder / "go").touch()
    job.await_files("done")
    assert guests(cluster) == at_first
    assert list(map(len, at_first)) == [1, 1]
    (folder / "leave").touch()
    assert job.ended() == 3, job.describe()
    cluster.assert_clean()
    count, expected = in_guests(bare(cluster, folder, "sh", "-c", 'bash job.sh "$0"; true', ODD))
    assert (count, len(expected)) == (0, 8)
    assert in_guests(job.stdout) == (4, expected)


def test_srun_osvhpc_exec_gives_bare_metals_results(slurm):
    srun = ("srun", "--mpi=pmix", "--nodes=2", "--ntasks=4")
    expected = lines(slurm.run(*srun, RANKS, "sum").stdout)
    assert lines(slurm.run(*srun, "osvhpc", "exec", RANKS, "sum").stdout) == expected
    step = "srun --mpi=pmix osvhpc exec"
    job = slurm.submit(
        f"#SBATCH -N2 -n4 -o job.o%j -e job.e%j\n{step} {RANKS} sum\n{step} {MEMORY}", "-vm"
    )
    assert (job.wait(), len(expected)) == (0, 4), job.describe()
    assert in_guests(job.stdout) == (4, expected)
    slurm.assert_clean()


def test_a_plain_srun_takes_mpi_programs_into_the_guests(in_osv, slurm):
    expected = lines(slurm.run("srun", "--mpi=pmix", "-N2", "-n4", RANKS, "sum").stdout)
    script = f"""#!/bin/sh
#SBATCH -N2 -n4 -o job.o%j -e job.e%j
export SLURM_MPI_TYPE=pmix
srun --export=NONE -n 4 {RANKS} sum
srun -n 2 {MEMORY}
"""
    job = slurm.submit(script, "-vm")
    assert (job.wait(), len(expected)) == (0, 4), job.describe()
    assert (in_guests(job.stdout), job.stdout.count("MemTotal")) == ((0, expected), 2)
    assert [system[:3] for system in job.systems] == ["OSv"] * 4
    slurm.assert_clean()


def test_a_piped_array_through_the_qsub_shim(in_osv, cluster):
    folder = cluster.run_folder()
    array, index = ("-J", "PBS_ARRAY_INDEX") if cluster.name == "openpbs" else ("-t", "PBS_ARRAYID")
    script = f'echo "${index} $PWD $GIVEN"; mpirun {MEMORY}\n'
    line = f'PATH=$(osvhpc shims):$PATH; qsub {array} 1-2 -vm -v "GIVEN=a b"'
    job = Job(
        cluster, cluster.run("sh", "-c", line, stdin=script, cwd=folder).stdout.strip(), folder
    )
    assert job.ended() == 0, job.describe()
    assert in_guests(job.stdout) == (2, [f"1 {HOME} a b", f"2 {HOME} a b"])
    assert len(list(folder.glob("STDIN.o*[-.][12]"))) == 2
    cluster.assert_clean()


def test_an_interactive_job(in_osv, cluster):
    ours, theirs = pty.openpty()
    command = cluster.command("setsid", "--ctty", "--wait", "vsub", "-I", "-vm")
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        said = b""
        with open(ours, "r+b", buffering=0) as terminal:
            while b"$ " not in said:
                said += terminal.read(999) or pytest.fail(said.decode())
            terminal.write(f"echo; mpirun {MEMORY} </dev/null; echo over$?; exit\n".encode())
            while b"over0" not in said:
                said += terminal.read(999) or pytest.fail(said.decode())
            assert process.wait(PATIENCE) == 0
    assert in_guests(said.decode())[0] == 1
    assert not list(cluster.local(HOME).glob(".local/state/osvhpc/interactive/*"))
    cluster.assert_clean()


def test_keep_vm_alive(in_osv, cluster):
    job = cluster.submit("exit 4", "-vm", env={"KEEP_VM_ALIVE": "true"})
    wait_for(lambda: any(cluster.pids_of("sleep 3600 ", node) for node in cluster.nodes))
    assert sum(map(len, guests(cluster))) == 1
    job.cancel()
    assert job.ended() != 0
    assert "the script ended with status 4" in job.stderr
    cluster.assert_clean()


def test_without_vm_there_are_no_guests(cluster):
    job = cluster.submit(f'sort -u "$PBS_NODEFILE"; mpirun -np 1 {MEMORY}', "-l", "nodes=2:ppn=2")
    assert job.ended() == 0, job.describe()
    assert in_guests(job.stdout) == (0, ["n1", "n2"])
    assert "MemTotal" in job.stdout


def test_a_refused_job_never_reaches_the_queue(cluster):
    cluster.configure(limits={"ram": "2G"})
    for options, cure in (("vcpu=2", "did you mean vcpus?"), ("ram=3G", "give at most 2G")):
        done = cluster.run("vsub", "-vm", options, stdin="true", check=False)
        assert (done.returncode, done.stdout, cure in done.stderr) == (2, "", True)


def test_hooks_boot_guests_on_taps_and_the_job_adopts_them(in_osv, hooked):
    hooked.configure(site={"bridge": "br0", "boot_in_prologue": True})
    script = f'cd "$PBS_O_WORKDIR"; mpirun -np 2 {RANKS} wait'
    job = hooked.submit(script, "-l", "nodes=2", "-vm")
    job.await_files("ready-0", "ready-1")
    for node in hooked.nodes:
        running = hooked.processes(node).values()
        assert ["ifname=ovt" in line for line in running if QEMU in line] == [True]
        assert any(" job boot " in line for line in running), running
    (job.folder / "go").touch()
    assert job.ended() == 0, job.describe()
    hooked.assert_clean()
    assert lines(job.stdout) == lines(bare(hooked, job.folder, "sh", "job.sh"))
