"""What osvhpc knows about libraries and calls, as data."""

from __future__ import annotations

import re

from osvhpc.runtime.abi import syscalls

UNSERVED_CALLS = {name: call.note for call in syscalls.table() for name in call.refused_functions}
"""Why each of these functions keeps a program off OSv."""

# These files import such calls for uses that a rank does not have. So does most of what a
# distribution installs, and an interpreter imports whatever any script might call.
WELL_KNOWN = re.compile(
    r"^(ld-linux|lib(c|m|dl|rt|util|pthread|stdc\+\+|gcc_s|gfortran|gomp|quadmath)\.so"
    r"|lib(mpi|mpich|mpi(ch)?(cxx|fort)|open-(pal|rte)|pmix|prrte|hwloc|uc[mpst]|fabric)\.so"
    r"|lib(mpi_(cxx|mpifh|usempi|gnu|cray|intel|ibm)|mca_|event(_core|_extra|_pthreads)?[-.]))"
)
SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
INTERPRETERS = re.compile(
    r"^lib(python|perl|ruby|tcl|R|julia|jli|jvm|node)([-.0-9]|$)"
    r"|^(python|pypy|perl|ruby|tclsh|lua|node|bash|dash|zsh|ksh|tcsh|busybox)[.0-9]*$"
)
# These map their shadow memory at fixed addresses, among which are OSv's.
SANITIZERS = re.compile(r"^lib(a|t|l|hwa)san\.so")
