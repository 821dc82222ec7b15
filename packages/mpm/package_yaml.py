"""Reads and writes meta/package.yaml."""

from __future__ import annotations

import contextlib
import datetime
import re

import yaml

from osvhpc.core.config.yamlfile import YamlNode
from osvhpc.core.errors import UsageError, suggestion
from osvhpc.packages.mpm import versions, yaml_keys
from osvhpc.packages.mpm.manifest import FEATURES, Manifest, Notify
from osvhpc.packages.mpm.versions import Requirement
from osvhpc.packages.mpm.yaml_keys import Keys

_NEEDED = ("name", "title", "author")
_CAPSTAN = (*_NEEDED, "version", "require", "binary", "created", "platform")
_OURS = ("require_versions", "provides", "features", "environment", "library_path")
_DATE = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[t ]+(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)?)?"
    r" *(?:z|utc|([+-]\d\d?):?(\d\d)?(?: [a-z]+)?)?",
    re.IGNORECASE,
)


def _created(node: YamlNode, notify: Notify) -> str | None:
    text = node.text("created")
    if match := _DATE.fullmatch(text):
        year, month, day, hour, minute, second = (int(part or 0) for part in match.groups()[:6])
        hours, minutes = match[7] or "+0", match[8] or "0"
        offset = datetime.timedelta(hours=int(hours), minutes=int(hours[0] + minutes))
        with contextlib.suppress(ValueError):
            zone = datetime.timezone(offset)
            moment = datetime.datetime(year, month, day, hour, minute, second, tzinfo=zone)
            return moment.isoformat().replace("+00:00", "Z")
    if text.upper() not in ("", "N/A"):
        notify(f"{node.place}: the date {text!r} is ignored; write it as 2017-07-31 14:49")
    return None


def _requirement(node: YamlNode, text: str) -> Requirement:
    try:
        return versions.requirement(text)
    except UsageError as error:
        hint = "inside [ ], quote a range that has a comma" if text[:1] in "<>!=~" else error.hint
        raise node.fail(error.message, hint) from None


def _require(names: YamlNode, ranges: YamlNode) -> tuple[Requirement, ...]:
    found = [_requirement(item, item.text("a requirement")) for item in names.sequence("require")]
    required = [each.name for each in found]
    for name, node in ranges.mapping("require_versions").items():
        if name not in required:
            hint = suggestion(name, required) if required else "add it there"
            raise node.fail(f"{name} is not in `require`", hint)
        text = node.text(name)
        found.append(_requirement(node, f"{name} {'==' if text[:1].isalnum() else ''}{text}"))
    clauses: dict[str, tuple[tuple[str, str], ...]] = {}
    for each in found:
        clauses[each.name] = tuple(dict.fromkeys(clauses.get(each.name, ()) + each.clauses))
    return tuple(Requirement(name, given) for name, given in clauses.items())


def _path(node: YamlNode, what: str) -> str:
    path = node.text(what)
    if not path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise node.fail(f"{what} cannot be {path!r}", "give an absolute path in the package")
    return path


def read(node: YamlNode, reader: Keys) -> Manifest:
    given = reader.read(node, "the manifest", _CAPSTAN + _OURS, _NEEDED)
    name, version = given["name"].text("name"), given["version"].text("version")
    if not versions.is_name(name):
        raise given["name"].fail(
            f"{name!r} cannot name a package",
            f"use up to {versions.LONGEST} letters, digits and . _ + -",
        )
    if not versions.is_version(version):
        raise given["version"].fail(
            f"{version!r} cannot be a version", f"give one line of {versions.LONGEST} characters"
        )
    features = given["features"].sequence("features")
    folders = given["library_path"].sequence("library_path")
    return Manifest(
        name=name,
        title=given["title"].text("title"),
        author=given["author"].text("author"),
        version=version,
        require=_require(given["require"], given["require_versions"]),
        created=_created(given["created"], reader.notify),
        platform=given["platform"].text("platform") or None,
        binary={key: each.text(key) for key, each in given["binary"].mapping("binary").items()},
        provides={
            key: _path(each, key) for key, each in given["provides"].mapping("provides").items()
        },
        features=tuple(yaml_keys.choice(each, "a feature", FEATURES) for each in features),
        environment=yaml_keys.variables(given["environment"], "environment"),
        library_path=tuple(_path(each, "a folder of library_path") for each in folders),
    )


def to_yaml(data: object) -> bytes:
    """Text stays text: PyYAML quotes whatever would read as a number, a date or a truth value."""
    # Unless it escapes them, PyYAML turns Unicode's line breaks into spaces.
    plain = not re.search(r"\\x85|\\u202[89]", ascii(data))
    return yaml.safe_dump(data, allow_unicode=plain, sort_keys=False, width=1 << 30).encode()


def dump(manifest: Manifest) -> bytes:
    """As Capstan reads it: plain names in `require`, and ranges under a key that it ignores."""
    data = manifest.to_json() | {
        "require": [each.name for each in manifest.require],
        "require_versions": {each.name: each.range for each in manifest.require if each.clauses},
    }
    return to_yaml({key: data[key] for key in _CAPSTAN + _OURS if data[key]})
