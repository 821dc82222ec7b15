"""The user's own cloud-init settings, merged into ours within the keys that the site allows."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import UsageError


def read(path: str, allowed: Sequence[str]) -> dict[str, Any]:
    if not Path(path).is_file():
        raise UsageError(f"metadata={path} is not a file", "check the path")
    nodes = yamlfile.read(Path(path)).mapping("the file")
    for key, node in nodes.items():
        if key not in allowed:
            hint = f"it allows {', '.join(allowed) or 'no key'}"
            raise node.fail(f"the site does not allow the key {key!r} in metadata", hint)
    try:  # cloud-init wants numbers and booleans typed as YAML has them
        documents = yaml.safe_load_all(yamlfile.decode(Path(path).read_bytes(), path))
        values: dict[str, Any] = next(filter(None, documents), {})
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        reason = getattr(error, "problem", error)
        raise UsageError(f"{path}: {reason}", "quote that value") from None
    values = {key: value for key, value in values.items() if value is not None}
    for key in values.keys() & {"bootcmd", "runcmd"}:
        if isinstance(values[key], list):
            values[key] = [_command(item) for item in nodes[key].sequence(key)]
    if isinstance(files := values.get("write_files"), list):
        written = nodes["write_files"].sequence("write_files")
        files = [file for file in files if file is not None]
        values["write_files"] = [_file(*pair) for pair in zip(written, files, strict=False)]
    return values


def _command(node: yamlfile.YamlNode) -> str | list[str]:
    """As it was typed: YAML would make `no` a boolean, and `010` eight."""
    if isinstance(node.value, dict):
        raise node.fail("that is not a command", "quote a command that holds `: `")
    if isinstance(node.value, list):
        return [_text(word, "a command's word") for word in node.value]
    return _text(node, "a command")


def _text(node: yamlfile.YamlNode, name: str) -> str:
    return node.value if isinstance(node.value, str) else node.text(name)


def _file(node: yamlfile.YamlNode, typed: Any) -> dict[str, Any]:
    fields = node.mapping("an item of write_files")
    if "path" not in fields or fields["path"].value is None:
        raise node.fail("an item of write_files has no path", "add `path: FILE` to it")
    texts = {
        name: _text(fields[name], name)
        for name in fields.keys() & {"path", "content", "permissions", "owner"}
        if fields[name].value is not None and not isinstance(typed.get(name), bytes)
    }
    return {name: value for name, value in typed.items() if value is not None} | texts


def merge(ours: Any, theirs: Any, name: str = "metadata") -> Any:
    """Their items follow ours, and their values win."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = {key: merge(ours[key], theirs[key], key) for key in ours.keys() & theirs.keys()}
        return ours | theirs | both
    if isinstance(ours, list) and isinstance(theirs, list):
        return ours + theirs
    if isinstance(ours, list | dict):
        shape = (
            "a list, with `- ` before each item" if isinstance(ours, list) else "`key: value` lines"
        )
        raise UsageError(f"{name} in the metadata has the wrong form", f"write it as {shape}")
    return theirs
