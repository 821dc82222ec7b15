import codecs

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm import package_yaml
from osvhpc.packages.mpm.manifest import Manifest
from osvhpc.packages.mpm.versions import is_version, requirement
from tests.unit.packages.making import read_manifest

START = "name: app\ntitle: Café\nauthor: no\n"
CLEAN = f"{START}version: 1.10\nrequire:\n  - base\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}---\n",
        f"{CLEAN}created:\nplatform: ~\nbinary: null\n",
        f"{CLEAN}  -\n",
        f"{START}version: '1.10'\nrequire: base",
        f"<<: {{version: 1.10, title: other}}\n{START}require: [base, base]",
    ],
)
def test_metadata_as_people_save_it(data):
    assert read_manifest(data) == Manifest("app", "Café", "no", "1.10", (requirement("base"),))


@pytest.mark.parametrize(
    ("text", "created"),
    [
        ("2018-05-30T04:03:48Z", "2018-05-30T04:03:48Z"),
        ('"2019-09-16T07:52:38-04:00"', "2019-09-16T07:52:38-04:00"),
        ("2019-09-16T07:52:38.123456789-03:30", "2019-09-16T07:52:38-03:30"),
        ("2017-07-31 14:49", "2017-07-31T14:49:00Z"),
        ("2017-07-31", "2017-07-31T00:00:00Z"),
        ("2017/07/31 14:49", "2017-07-31T14:49:00Z"),
        ("N/A", None),
        ("", None),
    ],
)
def test_dates(text, created):
    notices = []
    assert read_manifest(f"{START}created: {text}", notices.append).created == created
    assert not notices


@pytest.mark.parametrize("text", ["01/02/2024", "2017-13-01", "2017-01-01 10:00+99"])
def test_an_unclear_date_is_not_guessed(text):
    notices = []
    assert read_manifest(f"{START}created: {text}", notices.append).created is None
    assert "package.yaml:4" in notices[0]


@pytest.mark.parametrize(
    ("text", "line", "cure"),
    [
        (f"{START}requires: [a]", 4, "did you mean require?"),
        (f"{START}Version: 1", 4, "did you mean version?"),
        ("title: a\nnmae: b\nauthor: c", 2, "did you mean name?"),
        (f"{START}require:\n\t- a", 5, "spaces, not tabs"),
        (f"{START}version:\xa01\nplatform: a", 4, "a plain space"),
        (f"name:\xa0a\n{START}", 1, "a plain space"),
        (f"```yaml\n{START}```", 1, "remove that line"),
        (f"{START}features: [nsf]", 4, "did you mean nfs?"),
        (f"{START}require: [a >=1, <2]", 4, "quote a range"),
        (f"{START}require: [abc]\nrequire_versions: {{abd: 1}}", 5, "did you mean abc?"),
        (f"{START}provides:\n  a: /../bin/sh", 5, "absolute path"),
        (f"{START}name: again", 4, "also at package.yaml:1"),
        (f'{START}platform: "\\ud800"', 4, "remove it"),
        (f"{START}---\nname: b", 5, "remove the `---`"),
        ("name: a\ntitle: b\nauthor:\n", 3, "add a line `author"),
        ("name: ../a\ntitle: b\nauthor: c", 1, "letters, digits"),
    ],
)
def test_a_mistake_gets_its_line_and_a_cure(text, line, cure):
    with pytest.raises(UsageError) as raised:
        read_manifest(text)
    assert raised.value.message.startswith(f"package.yaml:{line}: ")
    assert cure in raised.value.hint


@pytest.mark.parametrize(("key", "own"), [("description", True), ("requires", False)])
def test_unknown_keys_that_capstan_would_ignore_get_a_notice(key, own):
    notices = []
    assert read_manifest(f"{START}{key}: x", notices.append, own).require == ()
    assert notices[0].startswith(f"package.yaml:4: the unknown key '{key}' is ignored")


def test_ranges_are_kept_apart_from_what_capstan_reads():
    manifest = read_manifest(f"{START}version: 1.10\nrequire:\n- a >=1,<2\n- b")
    assert yaml.safe_load(package_yaml.dump(manifest)) == {
        "name": "app",
        "title": "Café",
        "author": "no",
        "version": "1.10",
        "require": ["a", "b"],
        "require_versions": {"a": ">=1,<2"},
    }


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("#" * (yamlfile.MAX_BYTES + 1), "larger than 1 MiB"),
        ("[" * 5000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (f"a: &a x\nb: [{'*a,' * 1001}]", "more than 1000 aliases"),
        (LAUGHS, "more than 20000 values"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 500}]", "4 MiB of text"),
    ],
    ids=["size", "depth", "self", "aliases", "expansion", "text"],
)
def test_yaml_past_a_limit_is_refused(text, reason):
    with pytest.raises(UsageError, match=reason):
        read_manifest(text)


_characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0")
_tricky = st.sampled_from(["no", "1.10", "010", "~", "null", "a: b", "#a", "a\x85b", "<<", "="])
_texts = (_tricky | st.text(_characters, max_size=12)).map(str.strip).filter(bool)


@given(_texts, _texts, _texts.filter(is_version), _texts)
def test_any_text_reads_back(title, author, version, value):
    wants = (requirement("a >=1.10"),)
    manifest = Manifest("010", title, author, version, wants, environment={"A": value})
    assert read_manifest(package_yaml.dump(manifest)) == manifest
    assert Manifest.from_json(manifest.to_json()) == manifest


_keys = st.sampled_from(["version", "require", "provides", "features", "created", "environment"])
_pieces = st.sampled_from([*"[]{}:,-\n\t \"'&*!|>a1/", "<<", "!!binary", "\\"])


@given(_keys, st.lists(_pieces, max_size=10))
def test_any_file_gives_a_manifest_or_names_its_place(key, pieces):
    try:
        outcome = read_manifest(f"{START}{key}: {''.join(pieces)}").name
    except UsageError as error:
        outcome = error.message[:12]
    assert outcome in ("app", "package.yaml")
