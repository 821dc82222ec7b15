"""A real Slurm on the test cluster."""

import contextlib
import itertools
import os
import re
import shutil
import signal

import pytest

from tests.batch.cluster import HEAD, USER, Cluster, wait_for
from tests.vm.harness import SLOWNESS

_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
ReturnToService=2
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-{count}] CPUs=2 RealMemory=8000
PartitionName=batch Nodes=ALL Default=YES
"""
_MUNGED = "munged --key-file=/srv/etc/munge.key " + " ".join(
    f"--{name}-file=/run/munge/{name}" for name in ("log", "pid", "seed")
)


class Slurm(Cluster):
    name = "slurm"
    CANCEL = "scancel"
    WALLTIME = 600
    CONFIG = "/srv/etc/slurm/slurm.conf"
    PLUGINS = "ProctrackType=proctrack/linuxproc\nSelectTypeParameters=CR_CPU\n"

    def __init__(self, folder, count=2):
        if prefix := os.environ.get("OSVHPC_TEST_SLURM"):
            self.path = f"{prefix}/bin:{prefix}/sbin:{self.path}"
        super().__init__(folder, count)

    def cgroup_config(self):
        """Nodes have no cgroups. Before 24.05 Slurm cannot be told so, but then it touches none of
        version 1 unless a plugin asks."""
        year = int(re.search(r"(\d+)\.", self.shell("slurmd -V"))[1])
        return f"CgroupPlugin={'disabled' if year >= 24 else 'cgroup/v1'}\n"

    def start_slurmd(self, node):
        self.daemon(node, "slurmd", "-D")

    def start(self):
        for program in ("slurmctld", "slurmd", "sbatch", "munged", "nft"):
            if not shutil.which(program, path=self.path):
                pytest.fail("install Debian's slurmctld, slurmd, slurm-client, munge and nftables")
        self.local(self.CONFIG).write_text(self.PLUGINS + _CONFIG.format(count=len(self.nodes)))
        self.local("/srv/etc/slurm/cgroup.conf").write_text(self.cgroup_config())
        (key := self.local("/srv/etc/munge.key")).write_bytes(os.urandom(64))
        key.chmod(0o600)
        for node in self.addresses:
            self.shell(f"mkdir /run/munge /var/spool/slurmctld /var/spool/slurmd; {_MUNGED}", node)
        self.daemon(HEAD, "slurmctld", "-D")
        for node in self.nodes:
            self.start_slurmd(node)
        self.await_idle()

    def await_idle(self):
        def states():
            return self.run("sinfo", "-hN", "-o", "%t", check=False).stdout.split()

        wait_for(lambda: states() == ["idle"] * len(self.nodes), 60 * SLOWNESS, self.queue)

    def queue(self):
        return self.shell("squeue; sinfo -R; tail -n 12 /srv/logs/*.log")

    def status(self, job):
        """Of an array, the greatest. A job that Slurm ended counts as failed."""
        text = self.run("scontrol", "-o", "show", "job", job).stdout
        rows = re.findall(r"JobState=(\w+).*? ExitCode=(\d+):(\d+)", text)
        if any(state in ("PENDING", "RUNNING", "COMPLETING") for state, _, _ in rows):
            return None
        return max(
            128 + int(signal) if int(signal) else int(code) or int(state != "COMPLETED")
            for state, code, signal in rows
        )

    def cancel_all(self):
        self.run("scancel", "--user", USER)

    def mend(self):
        if super().mend():  # nodes then report at once
            self.shell("scontrol reconfigure")

    @contextlib.contextmanager
    def crashed(self, node):
        """NODE loses all its processes and its /tmp, and is booted again after the block."""
        pids = self.processes(node).keys() - {self.pids[node]}
        for number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        self.shell("rm -rf /tmp/* /dev/shm/* /run/munge/*", node)
        self.shell(f"scontrol update NodeName={node} State=DOWN Reason=crash")  # as after a timeout
        try:
            yield
        finally:
            self.shell(f"rm -rf /var/spool/slurmd/*; {_MUNGED}", node)
            self.start_slurmd(node)
            self.shell(f"scontrol update NodeName={node} State=RESUME || true")

    @contextlib.contextmanager
    def preempting(self, grace_time):
        """An urgent job asks for all nodes."""
        self.shell(f"scontrol update PartitionName=batch GraceTime={grace_time}")
        self.shell("scontrol create PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF")
        everything = f"-N{len(self.nodes)}", "--exclusive", "-purgent", "-o/dev/null"
        job = self.run("sbatch", "--parsable", *everything, "--wrap", "true").stdout.strip()
        try:
            yield
        finally:
            self.run("scancel", job)
            wait_for(lambda: self.status(job) is not None)
            self.shell("scontrol delete PartitionName=urgent")
            self.shell("scontrol update PartitionName=batch GraceTime=0")

    def use_up_time(self, job):
        """Returns once Slurm has noticed, which it does twice a minute."""
        self.shell(f"scontrol update JobId={job} EndTime=now+2")
        wait_for(lambda: "Reason=TimeLimit" in self.run("scontrol", "show", "job", job).stdout)

    def hooks(self, verb):
        """Runs `osvhpc hook install` or `uninstall`."""
        self.shell(f"osvhpc hook {verb} slurm; scontrol reconfigure")
        for node in self.nodes:  # a node has read the file once it answers
            self.run("srun", "-w", node, "true")
