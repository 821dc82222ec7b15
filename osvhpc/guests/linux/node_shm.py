"""Memory in common for a node's built-in Linux guests, on which Open MPI's transport then runs."""

from __future__ import annotations

from osvhpc.core.errors import UsageError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import toolchain
from osvhpc.guests.plan import Field, GuestRequest

# runtime/linux/fs/node_shm.c knows these names.
_LIBRARY, _LIBRARY_FOR_RANKS = "/osvhpc/segments.so", "/dev/.osvhpc-segments.so"
_PIDS_FOR_A_GUEST = 1 << 14
_FLAGS = ("-shared", "-fPIC", "-nostdlib", "-fno-stack-protector")


def block(request: GuestRequest, *, by_fuse: bool) -> tuple[str, int] | None:
    """The guests know a segment by its file's inode, and 9p gives each guest its own numbers."""
    if request.machine.shared_memory and request.settings.vm.unclot and not by_fuse:
        raise UsageError(
            "Linux guests can share memory only if their files come by FUSE",
            "leave out share_by=9p, or unclot",
        )
    return request.machine.shared_memory if by_fuse else None


def library() -> dict[str, str]:
    """What the initramfs needs, by its path there."""
    return {_LIBRARY: str(toolchain.build("preload", _FLAGS))}


def segment_folder(request: GuestRequest, rank: RankRequest) -> str:
    """Where the rank's MPI is to keep its segments, if they are to be in the block. MPICH's cannot
    be: it waits on futexes in them, which Linux refuses for memory that it does not manage."""
    shares = request.split and "PMIX_NAMESPACE" in rank.env
    return str(request.folder.parent.resolve()) if shares else ""


def offer(request: GuestRequest, folder: str, env: dict[str, str]) -> list[Field]:
    """Adds the library to ENV, and gives the fields that the runtime needs."""
    if not (folder and request.machine.shared_memory):
        return []
    env["LD_PRELOAD"] = f"{env.get('LD_PRELOAD', '')} {_LIBRARY_FOR_RANKS}".lstrip()
    first_pid = int(request.place.name.rpartition("-")[2]) * _PIDS_FOR_A_GUEST
    return [("across", f"{request.machine.shared_memory[1]} {first_pid} {folder}/")]
