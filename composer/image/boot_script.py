"""From an image's boot line to the steps that the runtime's init/boot_script.c takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from osvhpc.composer.image.record import Record
from osvhpc.core.config import yamlfile
from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm import cmdline
from osvhpc.packages.mpm.cmdline import Command
from osvhpc.packages.mpm.file_tree import Item, LinkLoopError, follow

Step = tuple[str, str]
Reader = Callable[[str], bytes | None]
"""The content of a file in the image, or None if it has none."""

FORMAT: Step = ("format", "1")
CLOUD_INIT: Step = ("cloud-init", "")
LIBRARY_PATH = "LD_LIBRARY_PATH"
BUILT_IN = tuple(f"/bin/{name}.so" for name in ("cat", "cd", "echo", "showenv", "sleep"))
"""The programs that the runtime's init/builtins.c stands in for."""
_OSV_FOLDERS = ("", "/usr/lib")


def commands(line: str, env: Mapping[str, str], read: Reader) -> list[Command]:
    def script(path: str) -> str | None:
        content = read(path)
        if content and len(content) > yamlfile.MAX_BYTES:
            raise UsageError(f"{path} is too large for a script", "is it the right file?")
        return None if content is None else yamlfile.decode(content, path)

    return cmdline.parse(line, env, script)


def init_commands(tree: Mapping[str, Item], env: Mapping[str, str], read: Reader) -> list[Command]:
    """OSv runs the files in /init before its boot line."""
    paths = sorted(p for p in tree if p.startswith("/init/") and tree[p].kind != "folder")
    line = ";".join(f"runscript {cmdline.quote(path)}" for path in paths)
    return commands(line, env, read)


def environment(record: Record, own: Mapping[str, str]) -> dict[str, str]:
    """The image's variables, overridden by OWN. Library paths are joined, not replaced."""
    env = record.defaults | record.environment | dict(own)
    if own.get(LIBRARY_PATH) and record.environment.get(LIBRARY_PATH):
        env[LIBRARY_PATH] += f":{record.environment[LIBRARY_PATH]}"
    return env


def find_program(tree: Mapping[str, Item], name: str, path: str, cwd: str = "/") -> str | None:
    """The real path of a program, looked for as the runtime's command.c does."""
    folders = [cwd] if "/" in name else [*path.split(":"), *_OSV_FOLDERS, cwd]
    for folder in folders:
        try:
            real = follow(tree, os.path.join(folder or "/", name))
        except LinkLoopError:
            continue
        if real in tree and tree[real].kind == "file":
            return real
    return None


def mount_words(command: Command) -> Sequence[str] | None:
    """The address and folder, if the command is one of OSv's tools that mount NFS."""
    if command.argv[0] == "/tools/mount-nfs.so":
        return command.argv[1:]
    return command.argv[2:] if command.argv[:2] == ("/tools/mount-fs.so", "nfs") else None


def variables(step: str, env: Mapping[str, str]) -> Iterator[Step]:
    return ((step, f"{name}={value}") for name, value in sorted(env.items()))


def steps(record: Record, listed: Iterable[Command], *, literal: bool = False) -> Iterator[Step]:
    """Variables are put into the words at boot, after cloud-init, unless the words are LITERAL."""
    known: dict[str, str] = {}
    places: dict[str, str] = {}
    for command in listed:
        env = environment(record, command.env)
        yield from variables("env", dict(env.items() - known.items()))
        known = env
        for step, place in (("cwd", command.cwd), ("redirect", command.redirect)):
            # Not before a command that mounts: the folder or file may be on that mount.
            if place and places.get(step) != place and mount_words(command) is None:
                places[step] = place
                yield step, place
        yield from (("word" if literal else "expand", word) for word in command.argv)
        yield "run", command.ending


def later_steps(record: Record, path: str, read: Reader) -> Iterator[Step]:
    """For a script that runs in a booted guest, where `--env=NAME?=VALUE` yields to what is set."""
    line = f"runscript {cmdline.quote(path)}"
    listed = commands(line, record.env, read)
    preset = {name: "\0" for command in listed for name in command.env}
    forced = {k for it in commands(line, preset, read) for k, v in it.env.items() if v != "\0"}
    for step, text in steps(record, listed):
        yield "default" if step == "env" and text.partition("=")[0] not in forced else step, text


def opening(record: Record) -> list[Step]:
    """The steps that come before an image's commands, both under osvhpc and in plain QEMU."""
    env = variables("env", environment(record, record.env))
    return [FORMAT, *env, *([CLOUD_INIT] if "cloud-init" in record.features else [])]


def encode(script: Iterable[Step]) -> bytes:
    parts = [os.fsencode(part) for step in script for part in step]
    if any(0 in part for part in parts):
        raise UsageError("a command or a variable has a NUL character in it", "remove it")
    return b"".join(part + b"\0" for part in parts)


def mount_steps(record: Record, listed: Iterable[Command]) -> Iterator[Step]:
    """Steps for commands that mount NFS. If one fails, the guest reports it and keeps running."""
    for command in listed:
        env = environment(record, command.env)
        words = mount_words(command) or ()
        if len(words) != 2:
            raise UsageError(f"{command.argv[0]} is given {len(words)} words", "give URL FOLDER")
        yield from variables("env", env)
        yield from (("expand", words[0]), ("mount", " ".join(cmdline.expand(words[1:], env))))
