"""Lets a shell script go on in a new shell, from the top-level statement that it had reached.

The script runs on a host, so no save holds it. Instead each statement gets a prefix, by which bash
writes down the statement's line and its own state: a mark. A later run skips the earlier
statements, and takes that state over.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core import tools
from osvhpc.core.errors import UsageError

MARK, FIRST, HOLD, HELD = "mark", "first", "hold", "held"
"""Files: the last mark; the state before the script; an order to wait at the next mark; and the
sign that the shell does."""
_BASHS_OWN = re.compile(
    r"BASH.*|COMP_.*|EPOCH.*|S?RANDOM|SECONDS|LINENO|_|PIPESTATUS|FUNCNAME|PWD|OLDPWD|PPID|E?UID"
    r"|SHELLOPTS|GROUPS|HISTCMD|DIRSTACK|osvhpc_.*"
)
# A mark's fields end in NUL. It keeps $?, and takes no part in `set -e` or `set -x`.
_FUNCTIONS = r"""
osvhpc_write() {
    printf '%s\0' "$1" "$$"
    command -p grep -hs '"phase": *"start"' EVENTS/*.jsonl; printf '\0'
    alias -p; declare -f; trap -p; umask -p; shopt -p
    for osvhpc_each in c l n s v; do echo "ulimit -S$osvhpc_each $(ulimit -S$osvhpc_each)"; done
    printf 'cd -- %q\nset --' "$PWD"; shift
    for osvhpc_each; do printf ' %q' "$osvhpc_each"; done
    printf '\n%s\nreturn %s\n\0' "$osvhpc_options" "$osvhpc_status"
    compgen -v | while IFS= read -r osvhpc_each; do
        printf '%s\0' "$osvhpc_each"; declare -p "$osvhpc_each"; printf '\0'
    done
}
osvhpc_mark() {
    osvhpc_status=$? osvhpc_options=$(set +o)
    [[ -o errexit ]] && osvhpc_options+=$'\nset -e'  # $( ) turns it off
    if ((osvhpc_status)) && PREEMPTED; then  # that is why the statement failed, so it is not done
        : >|FOLDER/hold
    else
        ((osvhpc_status)) && command -p ln FOLDER/mark \
            FOLDER/failed."$(command -p date +%s.%N)" || :
        osvhpc_write "${@:2}" >|FOLDER/partial && command -p mv -f FOLDER/partial FOLDER/"$1"
    fi
    while [[ -e FOLDER/hold ]]; do : >|FOLDER/held; command -p sleep 1; done
    return "$osvhpc_status"
}
"""


class Mark(NamedTuple):
    line: int
    """That of the statement that the shell was about to run."""
    pid: int
    starts: list[str]
    """The job's events of starting ranks, until then."""
    commands: str
    """They give a shell all of the state but its variables."""
    variables: dict[str, str]
    """The command that sets each."""


def bash_for(interpreter: Sequence[str]) -> list[str]:
    """The command that runs the script in place of its INTERPRETER."""
    program, *options = interpreter
    if os.path.basename(program) == "env" and options:
        program, *options = options[0].removeprefix("-S").split()
    name = os.path.basename(program)
    if name not in ("bash", "sh", "dash"):
        raise UsageError(
            f"requeue=true can carry on a script of bash or sh, and not one of {name}",
            "start the script with #!/bin/bash",
        )
    return [program, *options] if name == "bash" else ["bash", "--posix", *options]


def _is_whole(text: str, bash: str) -> bool:
    if re.search(r"(?<!\\)(\\\\)*\\\n\Z", text):  # the line goes on
        return False
    check = subprocess.run(
        [bash, "-n", "-O", "extglob"], input=os.fsencode(text), capture_output=True, env={}
    )
    return not check.returncode and not check.stderr  # an open here-document is only a warning


def split(text: str) -> Iterator[tuple[int, str]]:
    """Pieces that add up to TEXT. A statement has its line's number, and a comment has 0."""
    bash, piece, first = tools.find("bash", "bash"), "", 0
    for number, line in enumerate(re.findall(r"[^\n]*\n|[^\n]+", text), start=1):
        if not piece and re.fullmatch(r"\s*(#.*)?\s*", line):
            yield 0, line
            continue
        piece, first = piece + line, first if piece else number
        if _is_whole(piece, bash):
            yield first, piece
            piece = ""
    if piece:  # bash will say what is wrong with it, if it gets there
        yield first, piece


def read(path: Path) -> Mark | None:
    try:
        line, pid, starts, commands, *rest, _ = os.fsdecode(path.read_bytes()).split("\0")
        variables = dict(zip(rest[::2], rest[1::2], strict=True))
        return Mark(int(line), int(pid), starts.splitlines(), commands, variables)
    except (OSError, ValueError):
        return None


def failures(folder: Path) -> list[tuple[float, Path]]:
    """When each statement that has failed ended, and the mark from before it."""
    return sorted((float(p.name.partition(".")[2]), p) for p in folder.glob("failed.[0-9]*"))


def state(first: Mark, mark: Mark) -> str:
    """A script that takes over what the shell did between two marks. The variables that it left
    alone are the new allocation's."""
    names = sorted(first.variables.keys() | mark.variables.keys())
    changed = [n for n in names if first.variables.get(n) != mark.variables.get(n)]
    text = "".join(
        f"unset -v {name}\n{mark.variables.get(name, '')}"
        for name in changed
        if not _BASHS_OWN.fullmatch(name)
    )
    return text + "shopt -s extglob\n" + mark.commands  # its functions may need that to be read


def write(
    path: Path,
    text: str,
    folder: Path,
    events: Path,
    line: int,
    carried: str,
    preempted: str = "((0))",
) -> None:
    """Writes the script TEXT to PATH, to start at LINE with the state CARRIED, and to keep marks
    in FOLDER. Every line keeps its number. PREEMPTED is a condition, for bash."""
    here = shlex.quote(str(folder))
    paths = {"FOLDER": here, "EVENTS": shlex.quote(str(events)), "PREEMPTED": preempted}
    functions = re.sub("|".join(paths), lambda match: paths[match[0]], _FUNCTIONS)
    (folder / "functions").write_bytes(os.fsencode(functions))
    # The old shell's functions include ours, with its folder in them.
    before, last, status = carried.rpartition("\nreturn ")
    (folder / "carried").write_bytes(os.fsencode(f"{before}\n. {here}/functions{last}{status}"))

    def mark(name: str, number: int) -> str:
        return f'{{ osvhpc_mark {name} {number} "$@" && :; }} 2>/dev/null; '

    start = f". {here}/functions; {mark(FIRST, 0)}"
    start += f"{{ . {here}/carried && :; }} 2>/dev/null; " * bool(carried)
    pieces = []
    for number, piece in split(text):
        if number >= max(line, 1):
            piece, start = start + mark(MARK, number) + piece, ""
        elif number:
            piece = "\n" * piece.count("\n")
        pieces.append(piece)
    path.write_bytes(os.fsencode("".join(pieces)))
