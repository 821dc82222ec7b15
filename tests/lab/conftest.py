import pytest

from tests.guests import BUILTIN, OSV_KINDS, usable

pytest.register_assert_rewrite("tests.lab.kvm")


@pytest.fixture(params=[*OSV_KINDS, BUILTIN], ids=lambda kind: kind.name)
def quick_guest(request):
    """Not for the session, or pytest would sort tests by guest, and boot the node for each."""
    return usable(request.param)
