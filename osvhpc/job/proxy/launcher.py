"""A rank's position in its job, as its launcher's variables tell."""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping

from osvhpc.core.errors import OsvhpcError


class Position:
    """KEY is the same for all ranks that belong in one guest, and for no others."""

    def __init__(
        self, key: str, local_rank: int, local_size: int, *, launched: bool, job: str = ""
    ) -> None:
        self.job = job
        """An id that the launch has on all its nodes, if it has one."""
        self.key = key
        self.local_rank = local_rank
        self.local_size = local_size
        self.launched = launched


def _hydra_proxy(env: dict[str, str]) -> int:
    """The process that started this node's ranks. It made the PMI socket, and is not the parent
    if a script stands between."""
    import socket

    try:
        pmi = socket.socket(fileno=int(env["PMI_FD"]))
    except (KeyError, ValueError, OverflowError, OSError):
        return os.getppid()
    try:
        return pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) or os.getppid()
    finally:
        pmi.detach()


def _read(env: dict[str, str]) -> Position:
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:
        # The server's port makes the key unique among this node's running jobs.
        names = sorted(n for n in env if n == "PMIX_NAMESPACE" or n.startswith("PMIX_SERVER_URI"))
        key = " ".join(env[name] for name in names) or str(os.getppid())
        rank, size = env["OMPI_COMM_WORLD_LOCAL_RANK"], env["OMPI_COMM_WORLD_LOCAL_SIZE"]
        # Open MPI 5 has no such secret, but its namespace holds mpirun's host and pid.
        secret = env.get("OMPI_MCA_orte_precondition_transports") or env.get("PRTE_LAUNCHED")
        job = secret and f"{zlib.crc32(os.fsencode(secret + env.get('PMIX_NAMESPACE', ''))):08x}"
        return Position(f"ompi {key}", int(rank), int(size), launched=True, job=job or "")
    if "MPI_LOCALNRANKS" in env:
        rank, size = env["MPI_LOCALRANKID"], env["MPI_LOCALNRANKS"]
        return Position(f"hydra {_hydra_proxy(env)}", int(rank), int(size), launched=True)
    # An interactive allocation's shell is a step too, with a reserved id.
    if "SLURM_STEP_TASKS_PER_NODE" in env and 0 <= int(env["SLURM_STEP_ID"]) < 0xFFFFFFF0:
        from osvhpc.core.config.values import slurm_counts

        node = int(env["SLURM_NODEID"])
        step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
        key = f"slurm {step} {node}"
        tasks = dict(enumerate(slurm_counts(env["SLURM_STEP_TASKS_PER_NODE"])))[node]
        return Position(key, int(env["SLURM_LOCALID"]), tasks, launched=True, job=step)
    return Position(f"alone {os.getpid()}", 0, 1, launched=False)


def close_leaked_descriptors(found: Position, env: Mapping[str, str]) -> None:
    """Hydra leaves its own pipes and sockets open in a rank. A Linux guest reads ahead from all
    that a rank inherits, and would consume messages that are meant for Hydra's own proxy."""
    if found.key.startswith("hydra ") and "PMI_FD" in env:
        for name in os.listdir("/proc/self/fd"):
            try:
                if int(name) > 2 and name != env.get("PMI_FD") and os.get_inheritable(int(name)):
                    os.close(int(name))
            except OSError:
                continue  # the listing's own


def is_beside_mpirun(env: Mapping[str, str]) -> bool:
    """Whether mpirun itself started this rank, and not one of its daemons."""
    if "PRTE_LAUNCHED" in env:  # the URI begins with the server's name, and mpirun is number 0
        return env.get("PMIX_SERVER_URI4", "").partition(";")[0].endswith(".0")
    if "MPI_LOCALNRANKS" in env and "OMPI_COMM_WORLD_RANK" not in env:  # Hydra's only proxy
        return env["MPI_LOCALNRANKS"] == env.get("PMI_SIZE")
    return env.get("OMPI_MCA_orte_local_daemon_uri") == env.get("OMPI_MCA_orte_hnp_uri")


def position(env: dict[str, str]) -> Position:
    try:
        found = _read(env)
        if not 0 <= found.local_rank < found.local_size:
            raise ValueError(f"rank {found.local_rank} of {found.local_size}")
    except (KeyError, ValueError) as error:
        raise OsvhpcError(
            f"the launcher's variables are incomplete or wrong ({error})",
            "unset the OMPI_*, MPI_* or SLURM_* variables that another job left behind",
        ) from None
    return found
