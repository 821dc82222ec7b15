"""A Slurm with cgroups, as sites run it. Each node's are below those that the caller has named."""

import os
import shlex
from pathlib import Path

import pytest

from tests.batch.cluster import wait_for
from tests.batch.slurm import Slurm

_ENTER = ("sh", "-ec", 'echo 0 >"$0/cgroup.procs"; exec "$@"')
_LIMITS = "ConstrainCores=yes\nConstrainRAMSpace=yes\n"


def _given():
    return [Path(each) for each in os.environ.get("OSVHPC_TEST_CGROUP", "").split(":") if each]


def kind():
    if not (given := _given()):
        pytest.skip("OSVHPC_TEST_CGROUP names no cgroup that a Slurm may have to itself")
    return _Version2 if (given[0] / "cgroup.controllers").exists() else _Version1


class _Confined(Slurm):
    name = "confined-slurm"
    PLUGINS = (
        "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup,task/affinity\n"
        "SelectTypeParameters=CR_CPU_Memory\nDefMemPerCPU=500\n"
        "MessageTimeout=100\nBatchStartTimeout=300\n"  # the lab node is slow
    )

    def __init__(self, folder, count=2):
        self.cgroups = [each / f"slurm-{os.getpid()}" for each in _given()]
        super().__init__(folder, count)

    def job_cgroups(self):
        return [path for each in self.cgroups for path in each.glob("*/**/job_*")]

    def _lay_out(self):
        self._stack.callback(self._remove_cgroups)  # after the nodes have ended
        super()._lay_out()

    def _remove_cgroups(self):
        folders = [at for each in self.cgroups for at, _, _ in os.walk(each, topdown=False)]
        wait_for(lambda: not any(Path(at, "cgroup.procs").read_text() for at in folders))
        for folder in folders:
            os.rmdir(folder)


class _Version1(_Confined):
    """Each controller has a tree of its own, and the caller names a cgroup in each."""

    def cgroup_config(self):
        return f"CgroupPlugin=cgroup/v1\n{_LIMITS}"

    def confinement(self, name):
        """The node's cgroups are the roots of a namespace."""
        before, script = [], "mount -t tmpfs none /sys/fs/cgroup"
        for cgroup in self.cgroups:
            for folder in (cgroup, cgroup / name):
                if not folder.exists():
                    folder.mkdir()
                    for path in (*folder.glob("cpuset.cpus"), *folder.glob("cpuset.mems")):
                        path.write_text((folder.parent / path.name).read_text())  # else empty
            controller = shlex.quote(next(filter(os.path.ismount, cgroup.parents)).name)
            at = f"/sys/fs/cgroup/{controller}"
            script += f"; mkdir {at}; mount -t cgroup -o {controller} none {at}"
            before += [*_ENTER, cgroup / name]
        return [*before, "unshare", "--cgroup"], script

    def start_slurmd(self, node):
        joins = 'for each in /sys/fs/cgroup/*; do echo 0 >"$each/cgroup.procs"; done'
        self.daemon(node, "sh", "-ec", f"{joins}; exec slurmd -D")


class _Version2(_Confined):
    def cgroup_config(self):
        return f"CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nEnableControllers=yes\n{_LIMITS}"

    def confinement(self, name):
        """The node's cgroup is the root of a namespace, with its first process in a leaf."""
        (cgroup,) = self.cgroups
        if not (own := cgroup / name).exists():
            (own / "init.scope").mkdir(parents=True)
            (cgroup / "cgroup.subtree_control").write_text("+cpu +cpuset +memory +pids")
        before = [*_ENTER, own, "unshare", "--cgroup", *_ENTER, own / "init.scope"]
        # slurmd does not start beside a mount from outside its namespace, even a covered one.
        before += ["unshare", "--mount", "sh", "-ec", 'umount -alt cgroup2; exec "$@"', "sh"]
        return before, "mount -t cgroup2 none /sys/fs/cgroup"

    def start_slurmd(self, node):
        service = "/sys/fs/cgroup/system.slice/slurmd.service"
        controls = " ".join(f"{service}/{up}/cgroup.subtree_control" for up in ("../..", ".."))
        enable = "echo +cpu +cpuset +memory >$each"  # as systemd would
        self.shell(f"mkdir -p {service}; for each in {controls}; do {enable}; done", node)
        self.daemon(node, "sh", "-ec", f"echo 0 >{service}/cgroup.procs; exec slurmd -D")
