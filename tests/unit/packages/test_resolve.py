import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm.versions import requirement
from osvhpc.packages.resolve import solver
from osvhpc.packages.resolve.solver import ResolveError
from osvhpc.packages.store import package_store
from tests.unit.packages.making import labels, manifest_text, member, mpm, resolve, snapshot


def test_order_is_depth_first_and_each_comes_once(stored, folder):
    stored("base", "1", ["osv.bootstrap"])
    stored("left", "1", ["base"])
    stored("right", "1", ["base"])
    top = folder("top", require=["left", "right", "base"])
    assert labels(top) == ["base 1", "left 1", "right 1", "top"]
    assert [each.sha256 is None for each in resolve(top).packages] == [False] * 3 + [True]


def test_the_newest_version_that_fits_all_is_taken(stored):
    for version in ("1.9", "1.10", "2.0"):
        stored("lib", version)
    stored("old", "1", ["lib <2"])
    assert labels(["lib"]) == ["lib 2.0"]
    assert labels(["lib", "old"]) == ["lib 1.10", "old 1"]


def test_a_conflict_shows_both_chains(stored, folder):
    stored("lib", "1")
    stored("lib", "2")
    stored("a", "1", ["lib <2"])
    stored("b", "1", ["lib >=2"])
    with pytest.raises(ResolveError) as raised:
        resolve(folder("top", require=["a", "b"]))
    assert "top -> a 1 -> lib <2 (which took 1)\n  top -> b 1 -> lib >=2" in raised.value.message


@pytest.mark.parametrize(("last", "end"), [("a", "a 1"), ("top", "top")])
def test_a_cycle_shows_its_chain(stored, folder, last, end):
    stored("a", "1", ["b"])
    stored("b", "1", [last])
    with pytest.raises(ResolveError, match=f"cycle: top -> a 1 -> b 1 -> {end}$"):
        resolve(folder("top", require=["a"]))


def test_a_missing_package_shows_its_chain_and_a_cure(stored):
    stored("library", "1")
    stored("a", "1", ["librray"])
    with pytest.raises(ResolveError, match="required by: a 1 -> librray") as raised:
        resolve(["a"])
    assert "did you mean library?" in raised.value.hint
    with pytest.raises(ResolveError, match="fits library >1; the store has 1"):
        resolve(["library>1"])


def test_a_folder_needs_no_manifest(tmp_path):
    assert labels(tmp_path) == ["app"]


def catalog(packages):
    found = [
        SimpleNamespace(name=name, version=version, requires=tuple(map(requirement, wants)))
        for (name, version), wants in packages.items()
    ]
    return SimpleNamespace(
        meaning=lambda wanted: wanted,
        candidates=lambda wanted: [each for each in found if each.name == wanted.name],
        lack=lambda wanted: (f"no {wanted}", ""),
    )


def test_choices_that_are_not_to_blame_are_not_tried_again():
    packages = {(f"p{n}", version): [] for n in range(40) for version in "21"}
    wants = [requirement(name) for name in (*(f"p{n}" for n in range(40)), "absent")]
    with pytest.raises(ResolveError, match=r"^no absent$"):
        solver.solve(wants, catalog(packages), None)


def test_a_long_chain_needs_no_recursion():
    packages = {(f"p{n}", "1"): [f"p{n - 1}"] * bool(n) for n in range(1100)}
    found = solver.solve([requirement("p1099")], catalog(packages), None)
    assert [each.name for each in found.packages] == [name for name, _ in packages]


def _wants(names):
    ranges = st.sampled_from(["", "==1", "==2", ">1", "<3"])
    return st.lists(st.tuples(st.sampled_from(names), ranges).map("".join), max_size=2)


_LATER = {"a": "bcd", "b": "cd", "c": "d"}
_universes = st.fixed_dictionaries(
    {(n, v): _wants(_LATER[n]) if n in _LATER else st.just([]) for n in "abcd" for v in "321"}
)


@given(_universes, st.permutations("abcd"))
def test_a_solution_is_found_whenever_there_is_one(packages, names):
    def is_sound(choice):
        wants = (requirement(text) for pair in choice.items() for text in packages[pair])
        return all(each.allows(choice[each.name]) for each in wants)

    try:
        found = solver.solve(list(map(requirement, names)), catalog(packages), None)
    except ResolveError:
        choices = itertools.product("123", repeat=4)
        assert not any(is_sound(dict(zip("abcd", each, strict=True))) for each in choices)
    else:
        assert is_sound({each.name: each.version for each in found.packages})


def test_a_lock_file_holds_the_build(cli, stored, folder):
    first = stored("lib", "1", files={"a": "first"})
    top = folder("top", require=["lib"])
    cli("package", "lock", top)
    stored("lib", "1", files={"a": "second"})
    stored("lib", "2")
    assert resolve(top).packages[0].sha256 == first.sha256
    cli("package", "remove", "--replaced")
    with pytest.raises(ResolveError, match=f"pins lib 1 with sha256 {first.sha256[:12]}"):
        resolve(top)
    cli("package", "lock", top)
    assert labels(top) == ["lib 2", "top"]
    (top / "meta/package.yaml").write_text(manifest_text("top", require=["lib <2"]))
    with pytest.raises(ResolveError, match="out of date"):
        resolve(top)


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"format": 2}, "a newer osvhpc"),
        ([], "is damaged"),
        ({"format": 1, "packages": [{"name": "a", "version": "1", "sha256": ".."}]}, "is damaged"),
    ],
)
def test_a_lock_file_that_cannot_be_read_is_refused(folder, record, words):
    with pytest.raises(OsvhpcError, match=words):
        resolve(folder("top", files={"meta/package.lock": json.dumps(record)}))


def test_capstans_repository_is_read_and_never_written(cli, home, stored):
    (packages := home / ".capstan/packages").mkdir(parents=True)
    (packages / "old.mpm").write_bytes(mpm(member("a", b"1"), name="old", version="1.10"))
    (packages / "old.yaml").write_text(manifest_text("old", "1.10"))
    (packages / "failed.mpm").write_text("<html>Not Found</html>")
    before = snapshot(packages.parent)
    assert (resolve(["old"]).packages[0].root / "a").read_text() == "1"
    rows = json.loads(cli("package", "list", "--json").stdout)
    assert [(row["name"], row["origin"]) for row in rows] == [("old", package_store.CAPSTAN)]
    notices = []
    with pytest.raises(ResolveError):
        resolve(["failed"], notices.append)
    assert "it is a web page" in notices[0]
    assert snapshot(packages.parent) == before

    (packages / "old.mpm").write_bytes(mpm(member("a", b"2"), name="old", version="1.10"))
    assert (resolve(["old"]).packages[0].root / "a").read_text() == "2"
    own = stored("old", "1.10")
    assert resolve(["old"]).packages[0].sha256 == own.sha256


def test_a_historic_name_yields_to_a_real_package(stored):
    notices = []
    resolution = resolve(["osv.httpserver-api >=0.57", "osv.cloud-init"], notices.append)
    assert [each.name for each in resolution.packages] == ["rest", "cloud-init"]
    assert resolution.features == {"rest", "cloud-init"}
    assert "osv.httpserver-api is a historic name; using rest" in notices
    stored("osv.httpserver-api", "0.57.0")
    assert labels(["osv.httpserver-api"]) == ["osv.httpserver-api 0.57.0"]
