"""What a new OSv can break is in one folder of the runtime."""

import re

from osvhpc.guests import toolchain


def test_only_compat_leans_on_osvs_insides():
    # Its private headers, a function by its C++ name, and the reading of its tables.
    insides = re.compile(r'#include ".*osv_(symbols|vfs)\.h"|"_Z\w+"|\b[ls]idt\b|%cr3,')
    leaning = [path for path in toolchain.files_of("osv") if insides.search(path.read_text())]
    assert len(leaning) > 5
    assert [path.name for path in leaning if "compat" not in path.parts[-3:-1]] == []
