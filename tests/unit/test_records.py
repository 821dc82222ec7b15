"""The one reader of stored records, and what it makes of damage in a ledger or a save."""

import contextlib
import json
from typing import NamedTuple, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core import records
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.state import saves
from tests.unit.ledgers import AWKWARD, running

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


class Shape(TypedDict):
    names: list[str]


class Pair(NamedTuple):
    name: str
    count: int = 1


def load(text):
    with records.reading("the file", "the cure"):
        return records.load(text, Shape, "the file", 1)


def test_any_name_comes_back_and_later_fields_are_ignored(tmp_path):
    records.save(path := tmp_path / "record", 1, {"names": [AWKWARD], "later": 7})
    assert load(path.read_bytes()) == {"names": [AWKWARD]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "line 1 column 1"),
        (b"\xff", "utf-8"),
        (b"[]", "Expected `object`"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"names": []}', "`format`"),
        (b'{"format": true, "names": []}', "$.format"),
        (b'{"format": 0, "names": []}', "no format 0"),
        (b'{"format": 1}', "`names`"),
        (b'{"format": 1, "names": ["a", 2]}', "$.names[1]"),
    ],
    ids=range(9),
)
def test_damage_names_the_file_the_cause_and_the_cure(text, cause):
    with pytest.raises(records.DamagedError, match=r"^the file is damaged") as caught:
        load(text)
    assert cause in caught.value.message
    assert caught.value.hint == "the cure"


def test_a_later_format_is_not_taken_for_damage():
    with pytest.raises(records.NewerError, match="the file has format 2"):
        load(b'{"format": 2, "names": 7}')


def test_a_named_tuple():
    assert records.named_tuple({"name": "a", "later": 7}, Pair) == Pair("a", 1)
    with pytest.raises(ValueError, match="name"):
        records.named_tuple({"count": 2}, Pair)
    with pytest.raises(ValueError, match=r"\$\.count"):
        records.named_tuple({"name": "a", "count": "2"}, Pair)


def damage(path, choice, value):
    record = json.loads(whole := path.read_text())
    keys = list(record) if isinstance(record, dict) else range(len(record))
    record[keys[choice % len(keys)]] = value
    path.write_text(json.dumps(record))
    return whole


@given(st.sampled_from(["job.json", "guests/1.json"]), st.integers(0, 12), JSON)
def test_any_value_in_a_ledger_gives_no_traceback(cli, name, choice, value):
    whole = damage(path := running().folder / name, choice, value)
    with contextlib.suppress(OsvhpcError):
        assert isinstance(json.loads(cli("ps", "--all", "--json").stdout), list)
    path.write_text(whole)


@given(st.integers(0, 5), JSON)
def test_any_value_in_a_save_gives_it_or_an_error(choice, value):
    guests = [{"name": "g1", "files": {"state": {"size": 5}}}]
    saves.commit("7", folder := saves.begin("7"), guests, restartable=True)
    damage(folder.parent / "save.json", choice, value)
    with contextlib.suppress(records.DamagedError, records.NewerError):
        save = saves.find("7")
        assert (type(save.job), type(save.saved_at), save.size in (0, 5)) == (str, float, True)
