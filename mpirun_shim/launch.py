"""Hands over to the user's own mpirun, which then starts a rank proxy for every rank."""

from __future__ import annotations

import os
import sys
import zlib
from typing import NoReturn

from mpirun_shim import kinds, openmpi, supervisor
from osvhpc.core import places
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import NotFoundError, UsageError
from osvhpc.guests import abilities
from osvhpc.job.protocol import intel_gtool, rendezvous
from osvhpc.job.proxy import rank_proxy, starter

_HOST_OPTIONS = {
    "-H",
    *(dashes + name for dashes in ("-", "--") for name in ("host", "hostfile", "machinefile")),
}
_HYDRAS_HOST_OPTIONS = {"-f", "-hosts", "--hosts", "-hostlist", "--hostlist"}
_HYDRAS_HOST_OPTIONS |= {"-machine", "-hosts-group"}  # Intel's


def find_real(name: str, setting: str | None) -> str:
    wanted = setting or name
    for folder in [""] if "/" in wanted else os.get_exec_path():
        path = os.path.join(folder, wanted)
        if os.path.isfile(path) and os.access(path, os.X_OK) and not places.is_shim(path):
            return path
    cure = "install Open MPI (Debian: openmpi-bin), load its module, or set OSVHPC_MPIRUN"
    raise NotFoundError(f"{wanted} was not found", "put it on PATH" if name == "srun" else cure)


def environment(kind: str, guest: str | None, vm: list[str]) -> dict[str, str]:
    job = os.environ.get(rendezvous.JOB, "")
    ours = intel_gtool.variables(job) if kind == kinds.INTEL else rendezvous.fork_agent()
    if os.environ.get("OMPI_MCA_odls") == rendezvous.IN_GUEST_STARTER and job:
        ours = {}  # the job's daemons are in the guests, and start the ranks there
    # Settings from the environment must reach the agents on other nodes too.
    for name, value in os.environ.items():
        if name.startswith("OSVHPC_"):
            ours[rendezvous.SETTING_PREFIX + name] = value
    if guest is not None:
        ours[rendezvous.GUEST_FLAG] = guest
    return {
        **rank_proxy.given_environment(),
        **ours,
        rendezvous.VM_FLAG: ",".join(vm),
        rendezvous.CWD: os.getcwd(),
        rendezvous.LAUNCH: os.urandom(4).hex(),
    }


def command_line(
    kind: str, chosen: Settings, real: str, arguments: list[str], env: dict[str, str]
) -> list[str]:
    """The real launcher's words. It refuses those that would start a rank on the host."""
    if kind != kinds.ORTE and chosen.vm.orted == "guest":
        raise UsageError(f"orted=guest is for Open MPI 4, and {real} is {kind}", "leave it out")
    needed = [name for name in env if name.startswith(rendezvous.PRIVATE_PREFIX)]
    if kind == kinds.INTEL:
        from mpirun_shim import intel

        return intel.command_line(real, arguments, os.environ, needed)
    if kind == kinds.HYDRA:
        from mpirun_shim import hydra

        proxy = [sys.executable, "-I", "-S", rendezvous.ENTRY, "rank"]
        return hydra.command_line(real, arguments, env, proxy, needed)
    openmpi.refuse_other_agents(arguments, os.environ)
    if kind == kinds.PRRTE:
        openmpi.refuse_running_daemons(arguments)
    else:
        openmpi.refuse_xterm(arguments, os.environ)
    # By its full path, Open MPI would take the path's prefix for every node's installation.
    return [os.path.basename(real), *arguments]


def _spans_pbs_nodes() -> bool:
    if "PBS_JOBID" not in os.environ:
        return False
    if "PBS_NUM_NODES" in os.environ:  # only Torque sets it
        return os.environ["PBS_NUM_NODES"] != "1"
    from osvhpc.batch import allocation

    return len(allocation.detect(os.environ).hosts) > 1


def needs_a_job(kind: str, chosen: Settings, arguments: list[str]) -> bool:
    """Whether guests must be up before mpirun starts: it is to see them as nodes, or to reach
    a PBS job's nodes, which it cannot do unless it was built for that PBS."""
    if rendezvous.JOB in os.environ or not _HOST_OPTIONS.isdisjoint(arguments):
        return False
    if kind in (kinds.HYDRA, kinds.INTEL) and not _HYDRAS_HOST_OPTIONS.isdisjoint(arguments):
        return False
    vm = chosen.vm
    as_nodes = (vm.vms_per_node != 1 and not vm.unclot) or vm.orted == "guest" or vm.spare_nodes
    return bool(as_nodes or _spans_pbs_nodes()) and abilities.keeps_launcher_on_host(chosen)


def _start_agent(key: str, env: dict[str, str], typed: list[str]) -> int:
    """This node's agent loads, and perhaps boots a guest, while mpirun starts. Gives its pid."""
    chosen = sorted(item for item in env.items() if item[0].startswith("OSVHPC_"))
    command = f"{zlib.crc32(os.fsencode(repr((typed, os.getcwd(), chosen)))):08x}"
    launcher = os.getpid()

    def serve() -> None:
        from osvhpc.job.agent import main as agent

        agent.for_launch(rendezvous.socket_path(key), command, launcher)

    connection, pid = rendezvous.join(key, serve, as_child=True)
    connection.close()
    return pid


def run(real: str, words: list[str], env: dict[str, str], typed: list[str]) -> NoReturn:
    """Runs the REAL launcher, and ends as it does. TYPED is what the user gave, by which the agent
    knows a repeated command."""
    # Without a job, the ranks on other nodes must start their agents, and so need Python anyway.
    has_other_nodes = env.get("SLURM_JOB_NUM_NODES", "1") != "1" or _HOST_OPTIONS & {*words}
    if rendezvous.JOB in env or not has_other_nodes:
        env = starter.put_first(env)
    if rendezvous.JOB in env:  # a persistent job has its agents, and its leader keeps the record
        supervisor.become(real, words, env)
    job, mask = env[rendezvous.LAUNCH], supervisor.hold_signals()
    agent, folder = _start_agent(job, env, typed), os.path.join(places.jobs(), job)
    supervisor.run(real, words, env, mask=mask, agent=agent, ledger_folder=folder)
