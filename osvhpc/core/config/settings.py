"""Settings, ranked: defaults, the site's file, the user's file, the environment, flags."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from osvhpc.core import places
from osvhpc.core.config import limits, mixed
from osvhpc.core.config.options import (
    SECTIONS,
    SPELLINGS,
    ChunkOptions,
    CloudOptions,
    Limit,
    Settings,
    SiteOptions,
    VmOptions,
)
from osvhpc.core.errors import UsageError, suggestion

if TYPE_CHECKING:
    from osvhpc.core.config.yamlfile import YamlNode

FORMAT = "1"
_TOP = ""
# A run of commas ends an item if KEY= or the end comes next. Any other comma is a value's own.
_COMMAS = re.compile(r"(?<!\\),[\s,]*")
_KEY_OR_END = re.compile(r"[\w-]+\s*=|$")


def _name(section: str, key: str, place: str) -> str:
    """The one spelling of KEY."""
    readers, name = SECTIONS[section], key.strip().lower()
    name = SPELLINGS.get(name, name)
    if name in readers:
        return name
    known = [*readers] if section else [*readers, *filter(None, SECTIONS), "limits", "format"]
    homes = [each for each in SECTIONS if name in SECTIONS[each]]
    where = f"it belongs under `{homes[0]}:`" if any(homes) else "it belongs at the top"
    hint = f"{where} in config.yaml" if homes else suggestion(key, known)
    raise UsageError(f"{place}: unknown key {key!r}", hint)


def _items(text: str) -> Iterator[str]:
    start = 0
    for commas in _COMMAS.finditer(text):
        if _KEY_OR_END.match(text, commas.end()):
            yield text[start : commas.start()]
            start = commas.end()
    yield text[start:]


def _pairs(text: str, place: str) -> Iterator[tuple[str, str]]:
    for item in filter(str.strip, _items(text)):
        key, equals, value = item.partition("=")
        if not equals:
            raise UsageError(f"{place}: {item!r} has no value", "write KEY=VALUE,KEY=VALUE")
        yield key, value.replace("\\,", ",").replace("\\+", "+")


def _lines(key: str, node: YamlNode) -> str:
    """Decoded as a flag would be, so that a path names the same file in every locale."""
    items = node.value if isinstance(node.value, list) else [node]
    return os.fsdecode("\n".join(item.text(key) for item in items).encode())


class _Layers:
    """Collects values; a later one replaces an earlier one."""

    def __init__(self) -> None:
        self.values: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        self.limits: list[Limit] = []
        self._recent: list[str] = []

    def take_recent(self) -> tuple[str, ...]:
        """The keys that were set since the last call."""
        names, self._recent = self._recent, []
        return tuple(sorted({*names}))

    def set(self, section: str, key: str, text: str, place: str, base: str) -> None:
        """A relative path is taken from BASE."""
        name = _name(section, key, place)
        self._recent.append(name)
        try:
            self.values[section][name] = SECTIONS[section][name](text.strip(), base)
        except ValueError as error:
            raise UsageError(f"{place}: {name} cannot be {text!r}", f"give {error}") from None

    def _add_node(self, section: str, key: str, node: YamlNode, base: str) -> None:
        if node.value is not None or key.lower() not in SECTIONS[section]:
            self.set(section, key, _lines(key, node), node.place, base)

    def _add_limit(self, key: str, node: YamlNode, base: str) -> None:
        name, text = _name("vm", key, node.place), _lines(key, node)
        try:
            self.limits += [limits.read(name, text, base)] if text else []
        except ValueError as error:
            raise node.fail(f"the limit of {name} cannot be {text!r}", f"give {error}") from None

    def add_file(self, path: str, *, is_site: bool) -> None:
        if not os.path.exists(path):
            return
        from pathlib import Path

        # PyYAML is slow to import, and most users have no file.
        from osvhpc.core.config import yamlfile

        base = os.path.dirname(os.path.abspath(path))
        for key, node in yamlfile.read(Path(path)).mapping("the file").items():
            name = key.lower()
            if name == "format":
                if node.text(key) != FORMAT:
                    raise node.fail(f"format {node.text(key)} is not known", "upgrade osvhpc")
            elif name in ("cloud", "limits", "site") and not is_site:
                raise node.fail(f"only the site may set `{name}`", f"see {places.site_settings()}")
            elif name == "limits":
                for child_key, child in node.mapping(key).items():
                    self._add_limit(child_key, child, base)
            elif name and name in SECTIONS:
                for child_key, child in node.mapping(key).items():
                    self._add_node(name, child_key, child, base)
            else:
                self._add_node(_TOP, key, node, base)

    def settings(self) -> Settings:
        return Settings(
            **self.values[_TOP],
            vm=VmOptions(**self.values["vm"]),
            site=SiteOptions(**self.values["site"]),
            cloud=CloudOptions(**self.values["cloud"]),
            limits=tuple(self.limits),
        )


def of_site() -> Settings:
    """The site's file alone, since root must not trust a user's settings."""
    layers = _Layers()
    layers.add_file(places.site_settings(), is_site=True)
    return layers.settings()


def _of_chunk(text: str, place: str, index: int) -> Iterator[tuple[str, str]]:
    """What the list TEXT says for the nodes of its INDEXth part."""
    if not (parts := mixed.split(text)):
        yield from _pairs(text, place)
    whole_jobs: dict[str, str] = {}
    for number, part in enumerate(parts):
        own = {_name("vm", key, place): value for key, value in _pairs(part.text, place)}
        for name, value in own.items():
            is_nodes = name in mixed.NODE_KEYS
            if not is_nodes and whole_jobs.setdefault(name, value) != value:
                raise UsageError(
                    f"{place}: {name} is the whole job's, and cannot differ between chunks",
                    f"give it once; only {', '.join(mixed.NODE_KEYS)} can differ",
                )
            if number == index or not is_nodes:
                yield name, value


def load(
    guest: str | None = None,
    vm: Iterable[str] = (),
    cwd: str | None = None,
    *,
    held: bool = True,
    env: Mapping[str, str] = os.environ,
) -> Settings:
    """The settings in force, given the `--guest` and `--vm` flags and where they were typed.
    Those who start no guest need not have them HELD within the site's limits."""
    lists = [(env.get("OSVHPC_VM", ""), "OSVHPC_VM"), *((text, "--vm") for text in vm)]

    def for_chunk(index: int) -> Settings:
        layers, base = _Layers(), cwd or "."
        layers.add_file(places.site_settings(), is_site=True)
        sites_own = layers.settings().vm
        layers.take_recent()
        layers.add_file(places.user_settings(), is_site=False)
        defaults = layers.take_recent()
        for key in SECTIONS[_TOP]:
            if text := env.get(variable := f"OSVHPC_{key.upper()}"):
                layers.set(_TOP, key, text, variable, base)
        if guest is not None:
            layers.set(_TOP, "guest", guest, "--guest", base)
        for text, place in lists:
            for key, value in _of_chunk(text, place, index):
                layers.set("vm", key, value, place, base)
        found = layers.settings()._replace(asked=layers.take_recent(), users_defaults=defaults)
        return limits.apply(found, sites_own, layers.values["vm"].keys()) if held else found

    if not (counts := mixed.counts(lists)):
        return for_chunk(0)
    kinds = [for_chunk(index) for index in range(len(counts))]
    return kinds[0]._replace(
        chunks=tuple(ChunkOptions(count, it.vm) for count, it in zip(counts, kinds, strict=True)),
        asked=tuple(sorted({key for each in kinds for key in each.asked})),
        notices=tuple(dict.fromkeys(line for each in kinds for line in each.notices)),
    )


def anchored(text: str, place: str, cwd: str) -> list[str]:
    """The list TEXT as single `KEY=VALUE` items that mean the same in any folder. A list with
    parts for several kinds of node stays one item."""
    if parts := mixed.split(text):
        return [
            mixed.join(it._replace(text=",".join(anchored(it.text, place, cwd))) for it in parts)
        ]
    items = []
    for key, value in _pairs(text, place):
        layers = _Layers()
        layers.set("vm", key, value, place, cwd)
        ((name, read),) = layers.values["vm"].items()
        if isinstance(read, str | tuple):
            value = read if isinstance(read, str) else ":".join(read)
        items.append(f"{name}=" + mixed.escaped(value.strip()).replace(",", "\\,"))
    return items


def offline() -> bool:
    return os.environ.get("OSVHPC_OFFLINE", "").lower() not in ("", "0", "no", "false")
