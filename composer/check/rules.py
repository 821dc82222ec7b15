"""What osvhpc knows about libraries and calls, as data."""

from __future__ import annotations

import re

from osvhpc.runtime.abi import syscalls

# Open MPI's C++ header puts these into a virtual method of every file that includes it.
IN_MPI_HEADER = frozenset({"MPI_Comm_spawn", "MPI_Comm_spawn_multiple"})
MPI_CLASSES = ("_ZN3MPI", "_ZNK3MPI")
# A user's library may well define a function of its own by one of these names.
COMMON_WORDS = frozenset({"clone", "daemon", "system", "unshare"})

_MPI_SPAWNS = dict.fromkeys(
    (
        *("MPI_Comm_spawn", "PMPI_Comm_spawn", "mpi_comm_spawn_", "mpi_comm_spawn_f08_"),
        *("MPI_Comm_spawn_multiple", "PMPI_Comm_spawn_multiple"),
        *("mpi_comm_spawn_multiple_", "mpi_comm_spawn_multiple_f08_"),
    ),
    "every rank must be known when the guest boots",
)
UNSERVED_CALLS = _MPI_SPAWNS | {
    name: call.note for call in syscalls.table() for name in call.refused_functions
}
"""Why each of these functions keeps a program off OSv."""

# These libraries make unserved calls only for things that a rank does not do: starting daemons,
# printing a stack trace, compiling code at run time. So does most of what a distribution installs.
WELL_KNOWN = re.compile(
    r"^(ld-linux|lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|gfortran|gomp|quadmath)\.so"
    r"|lib(mpi|mpich|mpi(ch)?(cxx|fort)|open-(pal|rte)|pmix|prrte|hwloc|uc[mpst]|fabric)\.so"
    r"|lib(mpi_(cxx|mpifh|usempi|gnu|cray|intel|ibm)|mca_|event(_core|_extra|_pthreads)?[-.])"
    r"|lib(OpenFOAM|Pstream)\.so)"
)
SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")

# What an interpreter calls depends on its script, so reading its code tells nothing.
INTERPRETERS = re.compile(
    r"^lib(python|perl|ruby|tcl|R|julia|jli|jvm)([-.0-9]|$)"
    r"|^(python|pypy|perl|ruby|tclsh|lua|bash|dash|zsh|ksh|tcsh)[.0-9]*$"
)
# These lay out the whole address space for themselves.
SANITIZERS = re.compile(r"^lib(a|t|l|hwa)san\.so")
