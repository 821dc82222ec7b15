"""Puts our hooks beside the site's own, and takes them out again."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from osvhpc.batch import installation
from osvhpc.batch.hooks import ownership
from osvhpc.core import files
from osvhpc.core.errors import OsvhpcError, UsageError

TORQUE_HOOKS = ("prologue", "prologue.parallel", "epilogue", "epilogue.parallel")
SLURM_KEYS = ("Prolog", "Epilog")
_MARK = "# osvhpc hook, format 1. `osvhpc hook uninstall` removes it."
_HIDDEN = "#osvhpc-saved: "
_ADDED = "  # added by osvhpc"


def _is_ours(path: Path) -> bool:
    return path.is_file() and _MARK.encode() in path.read_bytes()[:200]


def _our_line(name: str) -> str:
    config = os.environ.get("OSVHPC_SITE_CONFIG")
    setting = f"OSVHPC_SITE_CONFIG={shlex.quote(os.path.abspath(config))} " if config else ""
    return f'{setting}{shlex.join([*installation.command(isolated=True), "hook", name])} "$@"'


def _write(path: Path, name: str, sites_own: str, *, is_prologue: bool) -> None:
    """The site's hook decides the status; ours never does, even if osvhpc has been removed."""
    steps = [sites_own, _our_line(name)] if is_prologue else [_our_line(name), sites_own]
    with files.replacing(path) as partial:
        partial.write_bytes(os.fsencode("\n".join(["#!/bin/sh", _MARK, *steps, "exit 0", ""])))
        partial.chmod(0o755)


def require_trusted_installation() -> None:
    libraries = [path for path in sys.path if path.endswith("-packages") and os.path.exists(path)]
    for path in (sys.executable, sys.prefix, os.path.dirname(__file__), __file__, *libraries):
        ownership.require_trusted(path)


def _torque_paths(folder: Path) -> Iterator[tuple[str, Path, Path]]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder", "give Torque's mom_priv with --at")
    for name in TORQUE_HOOKS:
        yield name, folder / name, folder / f"{name}.site"


def install_torque(folder: Path) -> list[str]:
    paths = list(_torque_paths(folder))
    theirs = [each for each in paths if os.path.lexists(each[1]) and not _is_ours(each[1])]
    for _, path, kept in theirs:
        ownership.require_trusted(str(path))  # Torque will no longer check it for us
        if os.path.lexists(kept):
            raise OsvhpcError(f"both {path} and {kept} are the site's", "merge them, or move one")
    for _, path, kept in theirs:
        os.link(path, kept, follow_symlinks=False)  # not moved: a job may be starting
    for name, path, kept in paths:
        word = shlex.quote(str(kept.absolute()))
        # To Torque, a hook that a signal ended has succeeded.
        sites_own = (
            f'if [ -e {word} ]; then\n    {word} "$@"\n    status=$?\n'
            "    case $status in 0 | 129 | 1[3-8]?) ;; *) exit $status ;; esac\nfi"
        )
        _write(path, name, sites_own, is_prologue=name.startswith("prologue"))
    return [f"kept {path} as {kept.name}" for _, path, kept in theirs] + [
        f"wrote {path}" for _, path, _ in paths
    ]


def uninstall_torque(folder: Path) -> list[str]:
    done = []
    for _, path, kept in _torque_paths(folder):
        if _is_ours(path) and os.path.lexists(kept):
            kept.replace(path)
            done.append(f"restored {path}")
        elif _is_ours(path):
            path.unlink()
            done.append(f"removed {path}")
    return done


def _read_config(config: Path) -> str:
    if not config.is_file():
        raise UsageError(f"{config} is not a file", "give slurm.conf with --at")
    return os.fsdecode(config.read_bytes())


def _without_ours(text: str) -> str:
    text = re.sub(rf"\n.*{_ADDED}$", "", text, flags=re.M)
    return re.sub(rf"^{_HIDDEN}", "", text, flags=re.M)


def _rewrite(config: Path, text: str) -> None:
    status = config.stat()
    with files.replacing(config.resolve()) as partial:
        partial.write_bytes(os.fsencode(text))
        os.chown(partial, status.st_uid, status.st_gid)
        partial.chmod(status.st_mode)


def _refuse_hidden_hooks(text: str, config: Path, depth: int = 0) -> None:
    """Slurm keeps only the last of two Prolog lines, so one that we cannot move would be lost."""
    for line in (line.partition("#")[0].strip() for line in text.splitlines()):
        if re.search(r"(^|\s)(pro|epi)log\s*=", line, re.I):
            raise UsageError(
                f"{config} sets a hook where it cannot be moved: {line}",
                "put it on a line of its own in slurm.conf",
            )
        if (match := re.fullmatch(r"include\s+(\S+)", line, re.I)) and depth < 8:
            for path in filter(Path.is_file, [config.parent / match[1]]):
                _refuse_hidden_hooks(_read_config(path), path, depth + 1)


def _run_all(pattern: str) -> str:
    """Slurm runs the files that match a pattern in reverse order."""
    glob = re.sub(r"[^\w/.*?\[\]!-]", lambda match: "\\" + match[0], pattern)
    return (
        f'set --\nfor hook in {glob}; do [ ! -e "$hook" ] || set -- "$hook" "$@"; done\n'
        'for hook; do "$hook" || exit; done\nset --'
    )


def _slurm_script(config: Path, key: str) -> Path:
    return config.absolute().with_name(f"osvhpc-{key.lower()}")


def install_slurm(config: Path) -> list[str]:
    text, scripts = _without_ours(_read_config(config)), {}
    ownership.require_trusted(str(config.parent))
    for key in SLURM_KEYS:
        line = re.compile(rf'^[ \t]*{key}[ \t]*=[ \t]*("[^"\n]*"|[^\s#]*)\s*?(#.*)?$', re.I | re.M)
        patterns = [match[1].strip('"') for match in line.finditer(text)]
        scripts[key] = "\n".join(map(_run_all, filter(None, patterns)))
        text = line.sub(rf"{_HIDDEN}\g<0>", text)
    _refuse_hidden_hooks(text, config)
    body, ending = text.removesuffix("\n"), "\n" * text.endswith("\n")
    for key, sites_own in scripts.items():
        path = _slurm_script(config, key)
        _write(path, f"slurm-{key.lower()}", sites_own, is_prologue=key == "Prolog")
        body += f'\n{key}="{path}"{_ADDED}'
    _rewrite(config, body + ending)
    written = [*(_slurm_script(config, key) for key in SLURM_KEYS), config]
    return [f"wrote {path}" for path in written]


def uninstall_slurm(config: Path) -> list[str]:
    text, done = _read_config(config), []
    if _without_ours(text) != text:
        _rewrite(config, _without_ours(text))
        done.append(f"restored {config}")
    for path in filter(_is_ours, (_slurm_script(config, key) for key in SLURM_KEYS)):
        path.unlink()
        done.append(f"removed {path}")
    return done
