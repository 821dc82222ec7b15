"""What a rank proxy tells the agent about the process that is to run in the guest."""

from __future__ import annotations

from typing import NamedTuple


class RankRequest(NamedTuple):
    pid: int
    local_rank: int
    launched: bool
    """It was started by mpirun or srun, and not from a shell."""
    program: str
    """Its real path on the host. Empty if there is none, and then NOT_FOUND says why."""
    not_found: tuple[str, str, int] | None
    argv: list[str]
    env: dict[str, str]
    cwd: str
    umask: int
    cpus: list[int]
    """The host CPUs that the launcher bound it to."""
    descriptors: list[tuple[int, int, int, int, int]]
    """Those it inherited: number, flags, mode, device, inode."""
    limits: list[tuple[int, int]]
    """Soft and hard, for each resource in Linux's order. No limit is -1."""
    blocked: int
    ignored: int
    """Signal sets, with bit 0 for signal 1."""
    role: str = ""
    """Is "script" for a job's script and "daemon" for a launcher's, which are no MPI ranks."""

    def _first_number(self, *names: str) -> int:
        texts = (self.env.get(name, "") for name in names if self.launched)
        return int(next(filter(str.isdecimal, texts), 0))

    @property
    def world_rank(self) -> int:
        return self._first_number("PMIX_RANK", "PMI_RANK", "SLURM_PROCID")

    @property
    def labels(self) -> tuple[str, str]:
        """What telemetry calls it and its program."""
        return self.role or str(self.world_rank), self.argv[0].rpartition("/")[2]

    @property
    def world_size(self) -> int:
        """The job's ranks on all nodes, or 0 if no launcher says."""
        return self._first_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
