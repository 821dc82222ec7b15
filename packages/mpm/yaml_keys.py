"""Telling a mistyped key from one that belongs to another tool, and values common to metadata."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from osvhpc.core.config.yamlfile import YamlNode
from osvhpc.core.errors import suggestion
from osvhpc.packages.mpm.manifest import Notify

_LIKENESS = 0.72  # takes `nmae` for `name`, but not `description` for `version`


@dataclass(frozen=True)
class Keys:
    notify: Notify
    own: bool
    """The user wrote the file, so a mistyped key is an error. Otherwise it is a notice."""

    def read(
        self, node: YamlNode, what: str, known: Sequence[str], needed: Sequence[str] = ()
    ) -> dict[str, YamlNode]:
        """Every KNOWN key of NODE; those that are absent are empty."""
        given = node.mapping(what)
        absent = [key for key in known if key not in given]
        for key, child in given.items():
            if key in known:
                continue
            close = difflib.get_close_matches(key.lower(), absent, n=1, cutoff=_LIKENESS)
            if close and (self.own or close[0] in needed):
                raise child.fail(f"unknown key {key!r}", f"did you mean {close[0]}?")
            hint = f"; did you mean {close[0]}?" if close else ""
            self.notify(f"{child.place}: the unknown key {key!r} is ignored{hint}")
        values = {key: given.get(key, YamlNode(None, node.place)) for key in known}
        for key in needed:
            if not values[key].text(key):
                raise values[key].fail(f"{what} has no {key}", f"add a line `{key}: ...`")
        return values


def texts(node: YamlNode, what: str) -> tuple[str, ...]:
    return tuple(item.text(f"an item of {what}") for item in node.sequence(what))


def choice(node: YamlNode, what: str, choices: Sequence[str]) -> str:
    text = node.text(what)
    if text.lower() not in choices:
        raise node.fail(f"{what} cannot be {text!r}", suggestion(text, list(choices)))
    return text.lower()


def variables(node: YamlNode, what: str) -> dict[str, str]:
    """Names and values for an environment. A null value is an empty one."""
    given = node.mapping(what)
    for name, child in given.items():
        if not re.fullmatch(r"[^\s=?]+", name):
            raise child.fail(f"{name!r} cannot name a variable", "write `NAME: value`")
    return {name: child.text(name) for name, child in given.items()}
