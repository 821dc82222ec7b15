"""Whether a program will behave on OSv as it does on Linux, decided before anything boots."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import msgspec

from osvhpc.composer.check import rules
from osvhpc.composer.elf import elf_file
from osvhpc.composer.elf.closure import Closure, Member, resolve
from osvhpc.core.filesystem import HOST, FileSystem

_FIRST_LINE = 256  # as much of a script as Linux reads
_MOST_SCRIPTS = 5  # that may each be the interpreter of the last


class Finding(msgspec.Struct, frozen=True):
    kind: str
    file: str
    message: str
    """Goes on from the file's name: "calls ptrace: ..."."""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)} {self.message}"


class Report(msgspec.Struct, frozen=True):
    program: str
    problems: tuple[Finding, ...]
    notes: tuple[Finding, ...] = ()
    closure: Closure | None = None


def check(program: str, env: Mapping[str, str], cwd: str, files: FileSystem = HOST) -> Report:
    """PROGRAM is a real path, and ENV and CWD are those it will run with. Of a script, only its
    interpreter can be checked."""
    binary = _binary_for(program, cwd, files)
    if isinstance(binary, Finding):
        return Report(program, (binary,))
    closure = resolve(binary, env, cwd, files)
    problems, notes = list(_form(closure)), []
    for member in closure.members:
        names = [] if member.late else sorted(rules.UNSERVED_CALLS.keys() & member.facts.imports)
        if names and not _needs_its_imports(closure, member):
            notes.append(Finding("import", member.path, f"imports {', '.join(names)}"))
            continue
        problems += [
            Finding("call", member.path, f"calls {name}: {rules.UNSERVED_CALLS[name]}")
            for name in names
            if not _has_another_meaning(closure, name)
        ]
    return Report(program, tuple(problems), tuple(notes), closure)


def _binary_for(program: str, cwd: str, files: FileSystem) -> str | Finding:
    """The ELF file that runs for PROGRAM: itself, or the one that its #! line leads to."""
    path = program
    for _ in range(_MOST_SCRIPTS + 1):
        if not (files.isfile(path) and files.access(path, os.R_OK)):
            return Finding("unreadable", path, "cannot be read")
        with files.open(path) as file:
            start = file.read(_FIRST_LINE)
        if start.startswith(elf_file.MAGIC):
            return path
        words = start[2:].partition(b"\n")[0].partition(b"\0")[0].replace(b"\t", b" ").split(b" ")
        if not (start.startswith(b"#!") and any(words)):
            return Finding("script", path, "has no #! line that names its interpreter")
        name = os.fsdecode(next(filter(None, words)))
        if not files.exists(interpreter := os.path.join(cwd, name)):
            return Finding("script", path, f"names the interpreter {name!r}, which was not found")
        path = files.realpath(interpreter)
    return Finding("script", program, "leads through too many #! lines")


def _form(closure: Closure) -> Iterator[Finding]:
    if not closure.program.facts.native:
        yield Finding("architecture", closure.program.path, "is not built for x86-64")
    for name, parent in closure.missing:
        yield Finding("missing-library", parent.path, f"needs {name}, which was not found")
    for member in closure.members:
        if rules.SANITIZERS.match(member.name):
            yield Finding("sanitizer", member.path, "needs addresses that OSv itself uses")


def _needs_its_imports(closure: Closure, member: Member) -> bool:
    """The program, and the user's own libraries, are taken to call all that they import."""
    is_general = rules.WELL_KNOWN.match(member.name) or member.real_path.startswith(
        rules.SYSTEM_FOLDERS
    )
    return not rules.INTERPRETERS.match(member.name) and (
        member is closure.program or not is_general
    )


def _has_another_meaning(closure: Closure, name: str) -> bool:
    """Whether a library of the user's defines NAME, and not as a wrapper of the real function."""
    for member in closure.members[1:]:
        if _needs_its_imports(closure, member) and "dlsym" not in member.facts.imports:
            with elf_file.opened(member.real_path, closure.files) as elf:
                symbols = elf_file.Loaded(elf).symbols()
            if any(symbol.defined and symbol.name == name for symbol in symbols):
                return True
    return False
