"""OSv's command lines: words, quotes, separators, leading options and `runscript`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from osvhpc.core.errors import UsageError, suggestion

MOST_COMMANDS = 1000
_DEEPEST = 32

Scripts = Callable[[str], str | None]
"""The text of a file in the guest, or None if it has no such file."""

_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True))
_SPELLINGS = {ord(value): f"\\{key}" for key, value in _ESCAPES.items() if key != "'"}
_QUOTED = r'"(?P<quoted>(?:\\.|[^"\\])*)"'
# A quote counts only at the start of a word, and only a space ends one.
_TOKEN = re.compile(rf"(?P<end>&!|[;&!])|{_QUOTED}|(?P<bare>[^\s;&!][^ ;&!]*)", re.ASCII)
_ARGUMENT = re.compile(rf"{_QUOTED}|(?P<bare>\S+)", re.ASCII)
# The kernel takes its own options off the boot line first, by other rules.
_BOOT_OPTION = re.compile(r"\s*(-(?:\\.|[^\s\\])*)", re.ASCII)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)
_KERNEL_OPTIONS = (
    "assign-net bootchart console defaultgw delay disable_rofs_cache extra-zfs-pools ip leak "
    "maxnic mount-fs nameserver noinit nomount nopci nopivot norandom noshutdown "
    "power-off-on-abort preload-zfs-library rootfs sampler trace trace-backtrace verbose"
)


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    """With `$NAME` still in it: see `expand`."""
    env: dict[str, str]
    """The variables set up to the end of its line, since OSv's commands share them."""
    cwd: str | None = None
    redirect: str | None = None
    """A file for stdout and stderr. A leading `>>` appends."""
    ending: str = ";"
    """`;` waits for it; `&` goes on, and waits at the end; `&!` never waits; `!` waits, then
    stops the threads that it left."""
    kernel_options: tuple[str, ...] = ()
    """Other leading options, such as `--verbose`."""


def _word(token: re.Match[str]) -> str:
    text = token["bare"] or token["quoted"]
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


def quote(word: str) -> str:
    """WORD, written so that it reads back as one."""
    spelled = word.translate(_SPELLINGS)
    return spelled if re.fullmatch(r"[^ ;&!]+", word) else f'"{spelled}"'


def _substitute(word: str, env: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: env.get(match[1] or match[2], ""), word)


def expand(argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """Puts ENV's values in. A word that is `$NAME` alone becomes the value's words, or none."""
    words: list[str] = []
    for word in argv:
        value = _substitute(word, env)
        words += map(_word, _ARGUMENT.finditer(value)) if _VARIABLE.fullmatch(word) else [value]
    return words


def _split(line: str) -> Iterator[tuple[list[str], str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(line.rstrip("\t\r")):
        if not token["end"]:
            words.append(_word(token))
        elif words:
            yield words, token["end"]
            words = []
    if words:
        yield words, ";"


class _Reader:
    def __init__(self, env: Mapping[str, str], scripts: Scripts | None) -> None:
        self.env = dict(env)
        self.scripts = scripts
        self.places: dict[str, str] = {}
        self.kernel_options: list[str] = []
        self.commands: list[Command] = []
        self.seen = 0

    def option(self, word: str, place: str) -> None:
        name, _, value = word.removeprefix("--").partition("=")
        if name == "env":
            variable, equals, value = value.partition("=")
            if not (equals and variable.removesuffix("?")):
                raise UsageError(f"{place}: {word!r} sets nothing", "write --env=NAME=VALUE")
            if not (variable.endswith("?") and variable[:-1] in self.env):
                self.env[variable.removesuffix("?")] = _substitute(value, self.env)
        elif name in ("cwd", "redirect"):
            if not value:
                raise UsageError(f"{place}: {word!r} has no path", f"write --{name}=PATH")
            self.places[name] = _substitute(value, self.env)
        elif name in _KERNEL_OPTIONS.split():
            self.kernel_options.append(word)
        else:
            known = [f"--{each}" for each in f"env cwd redirect {_KERNEL_OPTIONS}".split()]
            raise UsageError(f"{place}: unknown option {word!r}", suggestion(f"--{name}", known))

    def read(self, text: str, callers: tuple[str, ...]) -> None:
        for line in text.split("\n"):
            found = list(_split(line))
            for words, _ in found:
                while words and words[0].startswith("-"):
                    self.option(words.pop(0), callers[-1])
            for words, ending in found:
                self.add(words, ending, callers)

    def add(self, words: list[str], ending: str, callers: tuple[str, ...]) -> None:
        self.seen += 1
        if self.seen > MOST_COMMANDS:
            raise UsageError(f"{callers[0]} has more than {MOST_COMMANDS} commands", "use fewer")
        if words[:1] == ["runscript"]:
            self.run_script(words[1:], callers)
        elif words:
            cwd, redirect = self.places.get("cwd"), self.places.get("redirect")
            options = tuple(self.kernel_options)
            self.commands.append(
                Command(tuple(words), dict(self.env), cwd, redirect, ending, options)
            )

    def run_script(self, arguments: list[str], callers: tuple[str, ...]) -> None:
        if len(arguments) != 1:
            raise UsageError(f"{callers[-1]}: runscript takes one file", "write runscript /run/SET")
        path = _substitute(arguments[0], self.env)
        text = self.scripts(path) if self.scripts and path.isprintable() else None
        if text is None:
            raise UsageError(
                f"{callers[-1]}: there is no script {path!r}", "name a file in the image"
            )
        if path in callers or len(callers) > _DEEPEST:
            chain = " -> ".join((*callers, path))
            raise UsageError(f"scripts run each other without end: {chain}", "remove a runscript")
        self.read(text, (*callers, path))


def parse(
    line: str, env: Mapping[str, str] | None = None, scripts: Scripts | None = None
) -> list[Command]:
    """The commands of a boot line. ENV is set already, so `--env=NAME?=VALUE` yields to it."""
    place = "the command line"
    reader = _Reader(env or {}, scripts)
    at = 0
    while option := _BOOT_OPTION.match(line, at):
        reader.option(re.sub(r"\\(.)", r"\1", option[1]), place)
        at = option.end()
    reader.read(line[at:], (place,))
    return reader.commands
