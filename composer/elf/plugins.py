"""The plug-ins that MPI libraries load with dlopen."""

from __future__ import annotations

import re

# What a library loads later, relative to its own folder. Debian's layout comes first.
PLUGINS = {
    "libopen-pal": ("openmpi/lib/openmpi3/mca_*.so", "openmpi/mca_*.so", "openmpi3/mca_*.so"),
    "libpmix": ("pmix/*mca_*.so", "pmix2/lib/pmix/*mca_*.so"),
}
# Components for hardware that a guest lacks, for the launcher's own daemons, and for OpenSHMEM.
UNUSED_PLUGINS = re.compile(
    r"_(ucx|uct|ofi|openib|psm2?|usnic|hcoll|ucc|cuda|smcuda)\.so$"
    r"|^mca_(mtl|plm|ras|rmaps|odls|iof|rtc|regx|filem|spml|sshmem|scoll|memheap|atomic)_"
)
