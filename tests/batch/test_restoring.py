"""Jobs on two nodes of a real cluster that are saved, killed, and restored on other nodes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from osvhpc.bench import foam
from tests.batch.cluster import HOME, wait_for
from tests.guests import osv  # noqa: F401
from tests.vm.harness import snapshot
from tests.vm.restarts import MPI4PY, STEPS, needs_mpi4py

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]
PAIRS = ("n1,n2", "n2,n3", "n1,n3", "n1,n2")
LAMMPS = """
lattice fcc 0.8442
region box block 0 6 0 6 0 6
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 3.0 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
fix 1 all nve
dump 1 all atom 20 atoms.dump
restart 50 a.restart b.restart
thermo 10
thermo_modify flush yes
run 600
"""
TIMES = re.compile(
    rb"^(Date|Time  |Host|PID|ExecutionTime|Loop time|Performance|Total wall|[\d.]+% CPU"
    rb"|\s*\(n\d \d\)|\s*\"?n\d\.\d+|(Pair|Neigh|Comm|Output|Modify|Other) +\|).*\n"
    rb"|CPU = \S+",
    re.MULTILINE,
)


class Launches:
    """Of one command, each in an allocation of its own. Output goes to `out`, beside the folder."""

    def __init__(self, cluster, launcher, words, guest, env=None, ranks=4):
        self.cluster, self.launcher, self.words, self.guest = cluster, launcher, words, guest
        self.env, self.ranks, self.work = env, ranks, cluster.run_folder() / "work"
        self.out = self.work.with_name("out")

    def start(self, nodes, vm=None):
        """On bare metal, without VM."""
        size = ["-N2", f"-w{nodes}", "--overcommit", f"--ntasks-per-node={self.ranks // 2}"]
        flags = [] if vm is None else ["--guest", self.guest, "--vm", f"ram=512M,{vm}"]
        if self.launcher == "mpirun":
            mapping = ["--map-by", f"ppr:{self.ranks // 2}:node", "--oversubscribe"]
            command = [*["osvhpc"] * bool(flags), "mpirun", *flags, *mapping, "-bind-to", "none"]
        else:
            command = ["srun", "--mpi=pmix", *size, *(["osvhpc", "exec", *flags] if flags else [])]
        command += self.words
        if self.launcher != "srun on a login node":
            files = "-o../out", "-e../err", "--open-mode=append"
            command = ["sbatch", "-Q", "--wait", *size, *files, "--wrap", " ".join(command)]
        with self.out.open("ab") as out, self.out.with_name("err").open("ab") as err:
            self.cluster.give(self.work.parent)
            command = self.cluster.command(*command, cwd=self.work, env=self.env)
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err
            )

    def describe(self):
        return self.out.read_text()[-1500:] + self.out.with_name("err").read_text()

    def results(self):
        assert self.process.wait() == 0, self.describe()
        files = snapshot(self.work).items()
        found = {n: (m, TIMES.sub(b"", d)) if "log" in n else (m, d) for n, (m, d) in files if d}
        return found, TIMES.sub(b"", self.out.read_bytes())

    def reach(self, lines):
        """Gives the id of the job that has come so far."""

        def job():
            assert self.process.poll() is None, self.describe()
            jobs = self.cluster.local(HOME).glob(".local/state/osvhpc/jobs/*/agents/n*")
            for folder in {path.parents[1] for path in jobs} - self.dead:
                states = [json.loads(each.read_text())[-1] for each in folder.glob("guests/[0-9]*")]
                if states == ["running"] * 2 and self.out.read_bytes().count(b"\n") >= lines:
                    return folder
            return None

        self.dead.add(folder := wait_for(job, 1200, self.describe))
        return folder.name

    def kill(self):
        for node in self.cluster.nodes:
            for pid in self.cluster.pids_of("osvhpc", node) | self.cluster.pids_of("qemu", node):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.cluster.cancel_all()

    def in_rounds(self, rounds):
        """The ALLOW of a program that waits before each of its ROUNDS."""

        def allow(part):
            for number in range(round(part * rounds)):
                self.work.with_name(f"round-{number}").touch()

        return allow

    def check(self, prepare, times=3, allow=lambda _: None):
        """ALLOW gets the part of the work that may be done before the next save."""
        prepare(self.work)
        allow(1)
        self.start(PAIRS[0])
        expected, total = self.results(), self.out.read_bytes().count(b"\n")
        shutil.rmtree(self.work.parent)
        self.work.parent.mkdir()
        prepare(self.work)
        self.dead, first = {*self.cluster.local(HOME).glob(".local/state/osvhpc/jobs/*")}, None
        for number, nodes in enumerate(PAIRS[:times]):
            self.start(nodes, f"restore={first}" if first else "")
            allow(part := (number + 1) / (times + 2))
            job = self.reach(int(total * part) - 1)
            first = first or job
            # A login node's output cannot be cut back, so there the ranks stop at their save.
            is_killed = self.launcher != "srun on a login node" and number != 1
            self.cluster.run("osvhpc", "checkpoint", job, *["--stop"] * (not is_killed))
            if is_killed:
                saved_at = self.out.stat().st_size
                allow(part + 0.5 / (times + 2))
                wait_for(lambda at=saved_at: self.out.stat().st_size > at, explain=self.describe)
                self.kill()
            self.process.wait()
            self.cluster.await_idle()
        allow(1)
        self.start(PAIRS[times], f"restore={first}")
        assert self.results() == expected
        self.cluster.assert_clean()


@pytest.fixture
def cluster(slurm_of_three, osv):  # noqa: F811
    slurm_of_three.configure(kernel=osv.env["OSVHPC_KERNEL"])
    return slurm_of_three


@pytest.mark.parametrize(
    ("launcher", "guest", "times"),
    [
        ("srun on a login node", "osv", 1),
        ("srun", "osv", 2),
        ("mpirun", "osv", 3),
        ("mpirun", "linux", 1),
    ],
)
def test_a_busy_job(cluster, launcher, guest, times):
    rounds = 2 * (times + 2)
    job = Launches(cluster, launcher, ["/srv/programs/restless", str(rounds)], guest)

    def prepare(work):
        work.mkdir()
        (work / "input").write_bytes(bytes(range(8)) * STEPS * rounds)

    job.check(prepare, times, job.in_rounds(rounds))


def test_openfoam(cluster, tmp_path):
    env = foam.prepare("simpleFoam", tmp_path, 4, 20)
    job = Launches(cluster, "mpirun", ["simpleFoam", "-parallel"], "osv", env)
    job.check(lambda work: shutil.copytree(tmp_path, work))


def with_file(name, text):
    def prepare(work):
        work.mkdir()
        (work / name).write_text(text)

    return prepare


@pytest.mark.skipif(not shutil.which("lmp"), reason="LAMMPS is not installed (Debian: lammps)")
def test_lammps(cluster):
    job = Launches(cluster, "mpirun", ["lmp", "-in", "in.melt"], "auto")
    job.check(with_file("in.melt", LAMMPS))


@needs_mpi4py
def test_mpi4py(cluster):
    job = Launches(cluster, "mpirun", ["/usr/bin/python3", "script.py", "10"], "osv")
    job.check(with_file("script.py", MPI4PY), allow=job.in_rounds(10))
