import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.packages.mpm import capstanignore


def ignored(patterns, path):
    rules = capstanignore.of(patterns)
    for name in path.strip("/").split("/"):
        rules = rules and rules.enter(name)
    return rules is None


@pytest.mark.parametrize(
    ("pattern", "hit", "missed"),
    [
        ("/a.txt", "/a.txt", "/d/a.txt"),
        ("a.txt", "/a.txt", "/axtxt"),
        ("/*.txt", "/a.txt", "/d/a.txt"),
        ("/**/*.o", "/d/e/a.o", "/d/a.out"),
        ("/d/**/a", "/d/a", "/d/ba"),
        ("/d/*", "/d/e/a", "/d"),
        ("/caf\xe9", "/cafe\u0301", "/cafe"),
        ("/cafe\u0301", "/caf\udcc3\udca9", "/caf\udce9"),
        ("/d/", "/d/a", "/dd"),
        ("/a[1]?(+", "/a[1]?(+", "/a1x(+"),
        ("/" + "*a" * 30 + "b", "/" + "a" * 30 + "b", "/" + "a" * 200),
    ],
)
def test_patterns(pattern, hit, missed):
    assert ignored([pattern], hit)
    assert not ignored([pattern], missed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_as_people_save_it(encoding):
    notices = []
    data = "/é \r\n\r\n# note\r\n  /a#b  # note\r\n!/keep".encode(encoding)
    assert capstanignore.parse(data, "file", notices.append) == ["/é", "/a#b", "!/keep"]
    assert [line[:7] for line in notices] == ["file:5:"]


@given(
    st.lists(st.sampled_from(["a", "b", "*", "a*", "*b", "**"]), max_size=3),
    st.sampled_from(["a", "*", "*b"]),
    st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=5),
)
def test_patterns_agree_with_regular_expressions(first, last, names):
    levels = [*first, last]
    parts = ("(/[^/]+)*" if each == "**" else "/" + each.replace("*", "[^/]*") for each in levels)
    path = "/" + "/".join(names)
    assert ignored(["/".join(levels)], path) == bool(re.fullmatch("".join(parts) + "(/.*)?", path))
