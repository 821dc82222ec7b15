"""Whether a program will behave on OSv as it does on Linux, decided before anything boots."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

import msgspec

from osvhpc.composer.check import reachability, rules
from osvhpc.composer.elf.closure import Closure, Member, resolve
from osvhpc.composer.elf.elf_file import MAGIC
from osvhpc.core.filesystem import HOST, FileSystem

_ALWAYS = {
    reachability.AT_LOAD: " as it loads",
    reachability.UNTRACED: " in code that cannot be traced",
}


class Finding(msgspec.Struct, frozen=True):
    kind: str
    file: str
    message: str
    """Goes on from the file's name: "calls fork: ..."."""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)} {self.message}"


class Report(msgspec.Struct, frozen=True):
    program: str
    problems: tuple[Finding, ...]
    notes: tuple[Finding, ...] = ()
    closure: Closure | None = None


def check(program: str, env: Mapping[str, str], cwd: str, files: FileSystem = HOST) -> Report:
    """PROGRAM is a real path, and ENV and CWD are those it will run with."""
    if not files.access(program, os.R_OK):
        return Report(program, (Finding("unreadable", program, "cannot be read"),))
    with files.open(program) as file:
        if file.read(len(MAGIC)) != MAGIC:
            message = "is a script, and OSv has no processes to run its commands in"
            return Report(program, (Finding("script", program, message),))
    closure = resolve(program, env, cwd, files)
    calls = list(_needed_calls(closure))
    return Report(program, (*_form(closure), *calls), tuple(_idle_imports(closure, calls)), closure)


def _form(closure: Closure) -> Iterator[Finding]:
    path, facts = closure.program.path, closure.program.facts
    if not facts.native:
        yield Finding("architecture", path, "is not built for x86-64")
    elif not facts.interpreter:
        yield Finding("static", path, "has no dynamic loader, so its needs cannot be told")
    elif not facts.position_independent:
        message = "has a fixed address, and ranks share one address space (link it with -pie)"
        yield Finding("not-pie", path, message)
    for name, parent in closure.missing:
        yield Finding("missing-library", parent.path, f"needs {name}, which was not found")
    for member in closure.members:
        if _is_used_interpreter(closure, member):
            yield Finding(
                "interpreter", member.path, "is an interpreter, whose needs cannot be told"
            )
        if rules.SANITIZERS.match(member.name):
            yield Finding("sanitizer", member.path, "needs an address space of its own")


def _is_used_interpreter(closure: Closure, member: Member) -> bool:
    """Whether MEMBER is an interpreter, and is the program or is called by it directly. One that
    only a library calls does not count: like that library's call of system, it is rarely used."""
    program = closure.program
    return bool(rules.INTERPRETERS.match(member.name)) and (
        member is program
        or bool(reachability.exports(member.real_path, program.facts.imports, closure.files))
    )


def _is_traced(member: Member) -> bool:
    return not (
        member.late
        or rules.WELL_KNOWN.match(member.name)
        or member.real_path.startswith(rules.SYSTEM_FOLDERS)
    )


def _unserved(closure: Closure, libraries: list[Member]) -> set[str]:
    """The unserved calls, less the names that one of LIBRARIES gives a meaning of its own."""
    names = set(rules.UNSERVED_CALLS)
    callers = (closure.program, *libraries)
    if words := {name for each in callers for name in rules.COMMON_WORDS & {*each.facts.imports}}:
        for library in libraries:
            if "dlsym" not in library.facts.imports:  # or it may be a wrapper of the real one
                names -= reachability.exports(library.real_path, words, closure.files)
    return names


def _own_imports(program: Member, files: FileSystem) -> set[str]:
    """The program's imports, less those that only MPI's C++ header put there."""
    names = set(program.facts.imports)
    doubtful = names & rules.IN_MPI_HEADER
    if doubtful and any(name.startswith(rules.MPI_CLASSES) for name in names):
        for name, entries in reachability.entry_points(program.real_path, doubtful, files).items():
            if all(entry.startswith(rules.MPI_CLASSES) for entry in entries):
                names.remove(name)
    return names


def _needed_calls(closure: Closure) -> Iterator[Finding]:
    """The program's own calls, and those it reaches through libraries that are not the system's."""
    libraries = [member for member in closure.members[1:] if _is_traced(member)]
    # For each name, the calls that it leads to and who makes them.
    leads_to = {name: {(name, "")} for name in _unserved(closure, libraries)}
    entries: dict[str, dict[str, list[str]]] = {library.path: {} for library in libraries}
    growing = True
    while growing:
        growing = False
        for library in libraries:
            known = entries[library.path]
            if names := (leads_to.keys() & library.facts.imports) - known.keys():
                known |= reachability.entry_points(library.real_path, names, closure.files)
            for name, starts in known.items():
                calls = {(call, maker or library.path) for call, maker in leads_to[name]}
                for start in starts:
                    if not calls <= leads_to.setdefault(start, set()):
                        leads_to[start] |= calls
                        growing = True
    found = {call: where for start, where in _ALWAYS.items() for call in leads_to.get(start, ())}
    for name in sorted(_own_imports(closure.program, closure.files) & leads_to.keys()):
        for call, maker in leads_to[name]:
            found.setdefault((call, maker or closure.program.path), f" in {name}" if maker else "")
    for (call, maker), where in sorted(found.items()):
        yield Finding("call", maker, f"calls {call}{where}: {rules.UNSERVED_CALLS[call]}")


def _idle_imports(closure: Closure, calls: list[Finding]) -> Iterator[Finding]:
    for member in closure.members[1:]:
        names = sorted(rules.UNSERVED_CALLS.keys() & member.facts.imports)
        if names and not member.late and all(call.file != member.path for call in calls):
            yield Finding("import", member.path, f"imports {', '.join(names)}")
