"""The one reader of YAML that people write. Scalars stay text, and every value knows its line."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import yaml

from osvhpc.core.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_ALIASES = 1000
MAX_NODES = 20_000  # counted after aliases are expanded, like MAX_TEXT
MAX_TEXT = 4 << 20
_STRAYS = (
    ("\t", "a tab", "use spaces, not tabs"),
    ("\xa0", "a no-break space", "type a plain space in its place"),
    ("```", "a Markdown fence", "remove that line"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # escapes can spell these


class YamlNode(NamedTuple):
    """A value and its place. An empty value, `null` or `~` is None."""

    value: str | list[YamlNode] | dict[str, YamlNode] | None
    place: str

    def fail(self, message: str, hint: str = "") -> UsageError:
        return UsageError(f"{self.place}: {message}", hint)

    def mapping(self, name: str) -> dict[str, YamlNode]:
        if self.value is not None and not isinstance(self.value, dict):
            raise self.fail(f"{name} must hold `key: value` lines", "put a space after each colon")
        return self.value or {}

    def text(self, name: str) -> str:
        if isinstance(self.value, list | dict):
            raise self.fail(f"{name} must be a single value")
        return (self.value or "").strip()

    def sequence(self, name: str) -> list[YamlNode]:
        """A single value counts as a list of one. Empty items are left out."""
        if isinstance(self.value, dict):
            raise self.fail(f"{name} must be a list", "start each of its lines with `- `")
        items = self.value if isinstance(self.value, list) else [self]
        return [item for item in items if item.value is not None]


def read(path: Path, on_repeat: Callable[[str], None] | None = None) -> YamlNode:
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), str(path), on_repeat)


def parse(data: bytes, name: str, on_repeat: Callable[[str], None] | None = None) -> YamlNode:
    """A key that is given twice is an error. With ON_REPEAT, that is told, and the last counts."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{name} is larger than {MAX_BYTES >> 20} MiB", "is it the right file?")
    text = decode(data, name)
    try:
        _check_size(text, name)
        documents = yaml.compose_all(text, Loader=yaml.SafeLoader)
        roots = [root for root in documents if not root.tag.endswith(":null")]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        start = error.context_mark.line if error.context_mark else line
        raise _syntax_error(text, name, (line, start, line - 1), error.problem) from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise UsageError(
            f"{name} holds a character that YAML forbids", "save it as plain text"
        ) from None
    if len(roots) > 1:
        place = f"{name}:{roots[1].start_mark.line + 1}"
        raise UsageError(f"{place}: a second document starts here", "remove the `---` above it")
    return (
        _Converter(name, on_repeat).convert(roots[0], 0) if roots else YamlNode(None, f"{name}:1")
    )


def _syntax_error(text: str, name: str, suspects: tuple[int, ...], problem: object) -> UsageError:
    """PyYAML often notices a stray character only on the next line, so several are SUSPECTS."""
    lines = text.splitlines()
    for number in suspects:
        for stray, what, cure in _STRAYS:
            if 0 <= number < len(lines) and stray in lines[number]:
                return UsageError(f"{name}:{number + 1}: YAML does not allow {what} here", cure)
    return UsageError(
        f"{name}:{suspects[0] + 1}: {problem}", "check the indentation and quotes there"
    )


def decode(data: bytes, name: str) -> str:
    """The text of a file as editors save it: UTF-8 or UTF-16, with or without a BOM."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: the text is not UTF-8", "save it as UTF-8") from None


def _too_deep(place: str) -> UsageError:
    return UsageError(f"{place}: nested more than {MAX_DEPTH} deep", "flatten it")


def _too_many(place: str) -> UsageError:
    return UsageError(
        f"{place}: more than {MAX_NODES} values or {MAX_TEXT >> 20} MiB of text",
        "shorten it, or use fewer aliases",
    )


def _check_size(text: str, name: str) -> None:
    """PyYAML composes by recursion, so limits are checked on its flat stream of events."""
    depth = aliases = nodes = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        nodes += isinstance(event, yaml.NodeEvent)
        place = f"{name}:{event.start_mark.line + 1}" if event.start_mark else name
        if depth > MAX_DEPTH:
            raise _too_deep(place)
        if aliases > MAX_ALIASES:
            raise UsageError(f"{place}: more than {MAX_ALIASES} aliases", "use fewer aliases")
        if nodes > MAX_NODES:
            raise _too_many(place)


class _Converter:
    def __init__(self, name: str, on_repeat: Callable[[str], None] | None) -> None:
        self.name = name
        self.on_repeat = on_repeat
        self.nodes = 0
        self.characters = 0

    def convert(self, node: yaml.Node, depth: int, line: int | None = None) -> YamlNode:
        place = f"{self.name}:{(node.start_mark.line if line is None else line) + 1}"
        self.nodes += 1
        self.characters += len(node.value)
        if depth > MAX_DEPTH:
            raise _too_deep(place)
        if self.nodes > MAX_NODES or self.characters > MAX_TEXT:
            raise _too_many(place)
        if isinstance(node, yaml.SequenceNode):
            return YamlNode([self.convert(item, depth + 1) for item in node.value], place)
        if isinstance(node, yaml.MappingNode):
            return YamlNode(self._mapping(node, depth), place)
        if _NOT_TEXT.search(node.value):
            raise UsageError(f"{place}: an escape there is not a character", "remove it")
        return YamlNode(None if node.tag.endswith(":null") else node.value, place)

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, YamlNode]:
        merged: dict[str, YamlNode] = {}
        result: dict[str, YamlNode] = {}
        for key_node, value in node.value:
            key = self.convert(key_node, depth + 1)
            name = key.text("a key")
            if not name.isprintable():
                raise key.fail(f"the key {name!r} holds an invisible character", "type it again")
            if name in result:
                earlier = result[name].place
                if not self.on_repeat:
                    raise key.fail(f"{name} is given twice", f"it is also at {earlier}")
                self.on_repeat(f"{key.place}: {name} is given twice; that at {earlier} is ignored")
            child = self.convert(value, depth + 1, key_node.start_mark.line)
            if key_node.tag.endswith(":merge"):
                for source in child.value if isinstance(child.value, list) else [child]:
                    merged = source.mapping("<<") | merged
            else:
                result[name] = child
        return merged | result
