"""A real Slurm on the test cluster."""

import os
import re
import shutil

import pytest

from tests.batch.cluster import HEAD, USER, Cluster, wait_for

_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
ReturnToService=2
MinJobAge=3600
NodeName=n[1-{count}] CPUs=2 RealMemory=8000
PartitionName=batch Nodes=ALL Default=YES
"""


class Slurm(Cluster):
    name = "slurm"
    CANCEL = "scancel"
    WALLTIME = 600
    CONFIG = "/srv/etc/slurm/slurm.conf"

    def start(self):
        for program in ("slurmctld", "slurmd", "sbatch", "munged", "nft"):
            if not shutil.which(program, path=self.path):
                pytest.fail("install Debian's slurmctld, slurmd, slurm-client, munge and nftables")
        self.local(self.CONFIG).write_text(_CONFIG.format(count=len(self.nodes)))
        # Version 1 touches no cgroup unless a plugin asks for one.
        self.local("/srv/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (key := self.local("/srv/etc/munge.key")).write_bytes(os.urandom(64))
        key.chmod(0o600)
        files = [f"--{name}-file=/run/munge/{name}" for name in ("log", "pid", "seed")]
        munged = f"munged --key-file=/srv/etc/munge.key {' '.join(files)}"
        for node in self.addresses:
            self.shell(f"mkdir /run/munge /var/spool/slurmctld /var/spool/slurmd; {munged}", node)
        self.daemon(HEAD, "slurmctld", "-D")
        for node in self.nodes:
            self.daemon(node, "slurmd", "-D")
        self.await_idle()

    def await_idle(self):
        def states():
            return self.run("sinfo", "-hN", "-o", "%t", check=False).stdout.split()

        wait_for(lambda: states() == ["idle"] * len(self.nodes), 60, self.queue)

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

    def use_up_time(self, job):
        """Returns once Slurm has noticed, which it does twice a minute."""
        self.shell(f"scontrol update JobId={job} EndTime=now+2")
        wait_for(lambda: "Reason=TimeLimit" in self.run("scontrol", "show", "job", job).stdout)

    def hooks(self, verb):
        """Runs `osvhpc hook install` or `uninstall`."""
        self.shell(f"osvhpc hook {verb} slurm; scontrol reconfigure")
        for node in self.nodes:  # a node has read the file once it answers
            self.run("srun", "-w", node, "true")
