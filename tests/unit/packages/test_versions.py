import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm.versions import exactly, is_version, key, requirement


def test_free_text_versions_are_ordered():
    ordered = ["", "0.9", "1.8.0_92", "1.8.0_212", "1.9", "1.10-dev", "1.10rc1", "1.10rc2", "1.10"]
    ordered += ["1.10.RELEASE", "1.10.1", "2.1.8.RELEASE", "9aba80a", "10.14.1.0", "v1912"]
    assert all(key(older) < key(newer) for older, newer in itertools.pairwise(ordered))
    assert key("v1.10.0") == key("1.10") != key("1.1")


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("a >=4.1,<5", "4.1.4", "5.0"),
        ("a >= 4.1 < 5", "4.10", "4.0.9"),
        ("a==1.*", "1.10", "10.1"),
        ("a ==1.0.*", "1", "1.1"),
        ("a !=1.*", "2", "1.2"),
        ("a~=1.4", "1.10", "2.0"),
        ("a~=1.4.2", "1.4.3", "1.5"),
        ("a@9aba80a", "9aba80a", "9aba80b"),
        ("a 1.10", "1.10", "1.1"),
        ("a>1.8.0_92", "1.8.0_212", "1.8.0_92"),
        ("a>=0", "0", ""),
    ],
)
def test_ranges(text, inside, outside):
    assert requirement(text).allows(inside)
    assert not requirement(text).allows(outside)


@pytest.mark.parametrize("text", ["", "a b", "a, b", "a >=", "a => 1", "../a", "a >1.*", "a ^1"])
def test_what_is_no_requirement_is_refused(text):
    with pytest.raises(UsageError, match="is not a requirement"):
        requirement(text)


@given(st.text("ab1.0 ,<>=!~@*é", max_size=12))
def test_a_requirement_reads_back_or_is_refused(text):
    try:
        wanted = requirement(f"name{text}")
    except UsageError:
        return
    assert requirement(str(wanted)) == wanted


@given(st.text(min_size=1, max_size=20).filter(is_version))
def test_any_version_can_be_asked_for_exactly(version):
    assert requirement(f"a =={exactly(version)}").allows(version)
