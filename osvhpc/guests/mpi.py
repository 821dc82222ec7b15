"""The settings that fit an MPI library to a guest. A user's own choice stands where it can."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping

from osvhpc.core.errors import UsageError
from osvhpc.guests.plan import GuestRequest
from osvhpc.net import addresses

_DEFAULTS = {
    # A guest has no fabric adapter, and looking for one takes long.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_shmem": "mmap",
    # These need ioctls that no guest passes on to the host.
    "OMPI_MCA_fs": "^gpfs,lustre",
    # Started with no launcher, Open MPI would fork a daemon.
    "OMPI_MCA_ess_singleton_isolated": "1",
    # hwloc's plug-ins look for GPUs and displays.
    "HWLOC_PLUGINS_PATH": "/dev/null",
}
ALONE = _DEFAULTS | {"HWLOC_COMPONENTS": "-linux"}  # OSv describes no CPUs in /sys
"""For a program in an image, which may boot with no launcher and no osvhpc."""
# Open MPI loads every component to ask it, and no rank ever chooses these.
_NOT_FOR_RANKS = {
    "OMPI_MCA_state": "^hnp,novm,orted,tool",
    "OMPI_MCA_errmgr": "^default_hnp,default_orted,default_tool",
    "OMPI_MCA_reachable": "^netlink",
}
# In Open MPI 4 no rank chooses these either, unless the user sets one of their parameters.
_UNLESS_ASKED = {
    "OMPI_MCA_coll": "^adapt,han,monitoring,sm,sync",
    "OMPI_MCA_osc": "^monitoring,ucx",
    "OMPI_MCA_schizo": "^flux,jsm",
    "OMPI_MCA_pmix": "^flux",
}
# OSv gives out shared memory 2 MiB at a time. The usual 4 MiB plus its header would take 6 MiB.
_WHOLE_CHUNKS = {"OMPI_MCA_btl_vader_segment_size": str((4 << 20) - 4096)}
_ASKING = ("OMPI_MCA_coll_", "OMPI_MCA_pml_monitoring")
# PMIx's other stores are memory shared with the launcher, which is outside the guest.
_REQUIRED = {"PMIX_MCA_gds": "hash"}
JOB_NETWORK = f"{addresses.SUBNET}/{addresses.PREFIX}"
# Open MPI thinks these guests share one node, so it would try shared memory between them.
_TCP_ONLY = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_osc": "pt2pt", "OMPI_MCA_coll": "^sm,han"}
_TCP_ONLY_IN_5 = _TCP_ONLY | {"OMPI_MCA_osc": "rdma"}  # which has no pt2pt
_NO_SINGLE_COPY = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none", "OMPI_MCA_smsc": "^cma"}
# MPICH would read other ranks' memory, and ask for one address in all ranks for each window.
_MPICH_BETWEEN_GUESTS = {
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "MPIR_CVAR_CH4_XPMEM_ENABLE": "0",
    "MPIR_CVAR_SHM_SYMHEAP_RETRY": "0",
}
# Intel MPI's would too. And it reserves over 2 GiB for a heap and spare cells, which it can do
# without, and which the guests' common block could not hold.
_INTEL_BETWEEN_GUESTS = {
    "I_MPI_SHM_CMA": "0",
    "I_MPI_SHM_HEAP_VSIZE": "0",
    "I_MPI_SHM_CELL_EXT_NUM_TOTAL": "0",
}
# UCX's newer way to choose protocols looks up the network interface hundreds of times as a rank
# starts. Each look is some twenty calls to the host, and with TCP alone there is little to choose.
_MPICH_DEFAULTS = {"UCX_PROTO_ENABLE": "n"}
_IN_DEV_SHM = ("mpich_", "Intel_MPI_")
# MPI-IO would keep its shared file pointer in a mapped file, of which each guest has a copy.
_LOCKED_POINTER = {"OMPI_MCA_sharedfp": "lockedfile"}
_LUSTRE_MAGIC, _STATFS_WORDS = 0x0BD00BD0, 15
_SEGMENT_FOLDERS = tuple(
    f"OMPI_MCA_{part}_backing_directory" for part in ("btl_vader", "osc_sm", "osc_rdma")
)


def defaults(request: GuestRequest) -> dict[str, str]:
    yielding = {"OMPI_MCA_mpi_yield_when_idle": "1"} if request.layout.crowded else {}
    # This component trusts CPUID alone, and may find there a vector unit that does not work.
    scalar = {"OMPI_MCA_op": "^avx"} if request.machine.hidden_features else {}
    return _DEFAULTS | yielding | scalar


def _is_on_lustre(path: str) -> bool:
    status = (ctypes.c_long * _STATFS_WORDS)()
    return not ctypes.CDLL(None).statfs(os.fsencode(path), status) and status[0] == _LUSTRE_MAGIC


def _for_romio(request: GuestRequest) -> dict[str, str]:
    """ROMIO picks its driver by the file system's type, which 9p passes on. Its Lustre driver
    needs ioctls that no guest passes on."""
    return {"ROMIO_FSTYPE_FORCE": "ufs:"} if _is_on_lustre(request.ranks[0].cwd) else {}


def _is_mpich(env: Mapping[str, str], *, linked: bool) -> bool:
    return not linked and "PMIX_NAMESPACE" not in env and "PMI_RANK" in env


def _is_intel(env: Mapping[str, str]) -> bool:
    """Intel MPI is built on MPICH. Its launcher sets the first, and srun needs the second."""
    return "I_MPI_HYDRA_UUID" in env or (
        "I_MPI_PMI_LIBRARY" in env and "MPI_LOCALNRANKS" not in env
    )


def segment_redirects(folder: str) -> dict[str, str]:
    """Puts the segments of MPICH and Intel MPI in FOLDER, which ends with the job. They have no
    setting for that, and a killed MPICH leaves its files in /dev/shm."""
    return {f"/dev/shm/{name}*": f"{folder}/shm.{name}" for name in _IN_DEV_SHM}


def _for_mpich(request: GuestRequest, *, shares_memory: bool, is_intel: bool) -> dict[str, str]:
    """MPICH's own shared memory serves a node's ranks. UCX and libfabric would try theirs
    between guests, where it cannot work, so they get TCP alone."""
    if request.split and not shares_memory:
        raise UsageError(
            f"{'Intel MPI' if is_intel else 'MPICH'} needs shared memory between a node's ranks, "
            "and their guests share none",
            "use one guest to a node, or OSv guests with unclot=true",
        )
    between_guests = {}
    if request.split:
        between_guests = _INTEL_BETWEEN_GUESTS if is_intel else _MPICH_BETWEEN_GUESTS
    if not request.place.number:
        return between_guests
    interface = f"eth{int(bool(request.machine.network))}"
    provider = {"I_MPI_OFI_PROVIDER": "tcp"} if is_intel else {}  # it wins over FI_PROVIDER
    return {
        **between_guests,
        **provider,
        "UCX_TLS": "self,tcp",
        "UCX_NET_DEVICES": interface,
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": interface,
    }


def environment(
    env: Mapping[str, str], request: GuestRequest, *, linked: bool, segments: str = ""
) -> dict[str, str]:
    """ENV as a rank gets it. It is unchanged unless it is LINKED to Open MPI or has a launcher.

    SEGMENTS is the folder for shared memory, in a guest that has no /dev/shm of its own."""
    shares_memory = bool(segments and request.machine.shared_memory)
    if _is_mpich(env, linked=linked):
        required = _for_mpich(request, shares_memory=shares_memory, is_intel=_is_intel(env))
        return {**_MPICH_DEFAULTS, **_for_romio(request), **env, **required}
    if not linked and "PMIX_NAMESPACE" not in env:
        return dict(env)
    place, result = request.place, dict(env)
    required = dict(_REQUIRED)
    offered = defaults(request) | (_NOT_FOR_RANKS if "OMPI_COMM_WORLD_RANK" in env else {})
    offered |= _for_romio(request)
    if "OMPI_MCA_orte_hnp_uri" in env and not any(name.startswith(_ASKING) for name in env):
        offered |= _UNLESS_ASKED | (_WHOLE_CHUNKS if segments else {})
    if segments:
        required |= dict.fromkeys(_SEGMENT_FOLDERS, segments)
    if request.split:
        tcp_only = _TCP_ONLY_IN_5 if "PRTE_LAUNCHED" in env else _TCP_ONLY
        required |= _NO_SINGLE_COPY if shares_memory else tcp_only
        required |= _LOCKED_POINTER
    if place.number:
        result.pop("OMPI_MCA_btl_tcp_if_exclude", None)
        required["OMPI_MCA_btl_tcp_if_include"] = JOB_NETWORK
    return result | {n: v for n, v in offered.items() if n not in env} | required


def without_launcher(env: Mapping[str, str]) -> dict[str, str]:
    """ENV for a process that is not a rank."""
    return {n: value for n, value in env.items() if not n.startswith(("OMPI_", "PMIX_", "PMI_"))}
