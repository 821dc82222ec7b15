"""The variables that an image sets in shell scripts: Apptainer's %environment, and conda's
activation. Plain assignments are read here, since an image's code must not run on the host."""

from __future__ import annotations

import os
import re
import shlex

from osvhpc.composer.roots.builder import Builder
from osvhpc.composer.roots.root_file import USUAL_PATH, Record

_APPTAINER = "/.singularity.d/env"
_APPTAINERS_OWN = ("01-base.sh", "94-appsbase.sh", "95-apps.sh", "99-base.sh", "99-runtimevars.sh")
_LONGEST = 1 << 20
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "PYTHONPATH", "MANPATH", "LIBRARY_PATH", "CPATH")
_NAME = r"[A-Za-z_]\w*"
# How Apptainer writes a Dockerfile's ENV.
_WITH_DEFAULT = re.compile(rf'export ({_NAME})="\$\{{\1:-("[^"$`\\]*")\}}"')
_ASSIGNMENT = re.compile(
    rf"""(export +)?({_NAME})=("[^"`\\]*"|'[^'$]*'|[^\s"'`\\;&|<>()~]*)(\s+#.*)?""", re.ASCII
)
_EXPORT = re.compile(rf"export(( +{_NAME})+)", re.ASCII)
_VARIABLE = re.compile(rf"\$({_NAME})|\$\{{({_NAME})\}}|\$", re.ASCII)


def _assignments(text: str, known: dict[str, str]) -> dict[str, str] | None:
    """KNOWN after the script. None if only a shell could tell."""
    exported, values = set(known), dict(known)
    lookup = dict.fromkeys(_SEARCH_PATHS, "") | values
    for line in map(str.strip, text.splitlines()):
        if found := _WITH_DEFAULT.fullmatch(line):
            line = f"export {found[1]}={found[2]}"
        if found := _ASSIGNMENT.fullmatch(line):
            word = "".join(shlex.split(found[3]))
            if "\0" in word or any((m[1] or m[2]) not in lookup for m in _VARIABLE.finditer(word)):
                return None
            value = _VARIABLE.sub(lambda m: lookup[m[1] or m[2]], word)
            if len(value) > _LONGEST:
                return None
            values[found[2]] = lookup[found[2]] = value
            exported |= {found[2]} if found[1] else set()
        elif found := _EXPORT.fullmatch(line):
            exported |= set(found[1].split())
        elif line and not line.startswith("#"):
            return None
    return {name: value for name, value in values.items() if name in exported}


def record(root: Builder, digest: str, environment: dict[str, str] | None = None) -> Record:
    """For a root that has no configuration but its own files."""
    known = {"PATH": USUAL_PATH, **(environment or {})}
    prefix = known.get("CONDA_PREFIX")
    folder = f"{prefix}/etc/conda/activate.d" if prefix else _APPTAINER
    names = [n for n in root.names(folder) if n.endswith(".sh") and n not in _APPTAINERS_OWN]
    paths = [f"{folder}/{name}" for name in names]
    while paths:
        text = root.read(paths[0], _LONGEST)
        if text is None or (after := _assignments(os.fsdecode(text), known)) is None:
            break
        known, paths = after, paths[1:]
    return Record(digest, known, paths, [])
