"""The guest's YAML reader may refuse what PyYAML reads, but must never read it differently."""

import json
import random

import pytest
import yaml

from tests.runtime.targets import documents, spoiled


def tree_of(node):
    """As the guest sees it: every scalar is text, but for a plain one that means nothing."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: tree_of(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [tree_of(item) for item in node.value]
    return None if not node or (not node.style and node.value in ("", "~", "null")) else node.value


WORDS = [
    *"ab:-[]{}#\"'|>?~\\ \t\n\n",
    ": ",
    "- ",
    ", ",
    " #",
    "\n ",
    "\n  ",
    "|+",
    ">-",
    "...",
    "---",
]


def test_what_both_read_is_the_same(parse):
    rng = random.Random(1)
    inputs = [data for data in spoiled(rng, documents(), 1500) if data.isascii()]
    for start in ["", "k: "] * 2000:
        inputs.append((start + "".join(rng.choices(WORDS, k=rng.randint(1, 9)))).encode())
    compared, different = 0, []
    for data, ours in zip(inputs, parse("yaml", *inputs), strict=True):
        if ours.startswith(b"line "):
            continue
        try:
            theirs = tree_of(yaml.compose(data, yaml.BaseLoader))
        except yaml.YAMLError:
            continue
        compared += 1
        if json.loads(ours) != theirs:
            different.append((data, json.loads(ours), theirs))
    assert different[:5] == []
    assert compared > 500


@pytest.mark.parametrize(
    ("text", "seen"),
    [
        (b"a: b\n...c: d\n", b'{"a":"b","...c":"d"}'),
        (b'a: "b\\\n\n c"', b'{"a":"b\\u000ac"}'),
        (b"a: b\n...\n# end\n", b'{"a":"b"}'),
        (b"a: b\n...\nc: d\n", b"line 3: only one document is read"),
        (b"a: b\n---\nc: d\n", b"line 2: only one document is read"),
        (b"{a: b,\n a: c}", b"line 2: a key comes twice"),
        (b"{[a]: b}", b"line 1: a key must be text"),
        (b"[a,,b]", b"line 1: nothing stands before this comma"),
        (b'a: "b\\0c"', b"line 1: text cannot hold a NUL; use base64"),
        (b'a: "b\\x00c"', b"line 1: text cannot hold a NUL; use base64"),
        (b'a: "\\x4\x11"', b"line 1: an escape lacks its digits"),
    ],
)
def test_nothing_is_dropped_in_silence(parse, text, seen):
    assert parse("yaml", text) == [seen]
