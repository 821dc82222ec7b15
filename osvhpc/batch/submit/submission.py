"""Plans a submission: the script that the batch system gets, and the command that hands it over."""

from __future__ import annotations

import itertools
import os
import re
from typing import NamedTuple

from osvhpc.batch import hook_request, sizing
from osvhpc.batch.submit import chunks, qsub, script, shapes, wrapper
from osvhpc.core.config import limits, mixed, settings
from osvhpc.core.config.options import SECTIONS, Settings
from osvhpc.core.errors import OsvhpcError, UsageError

PIPED = "STDIN"
_PLACES = ("OSVHPC_HOME", "OSVHPC_RUN_DIR", "OSVHPC_SITE_CONFIG")
_XDG = tuple(f"XDG_{name}_HOME" for name in ("CACHE", "CONFIG", "DATA", "STATE"))
_ODD = re.compile(r"""[,'"`$&;|<>(){}\[\]*?\\]""")
_MOST_CORES = 9999
_MOST_NUMA_NODES = 8
_FILES = ("metadata", "disk", "vm_prologue", "vm_epilogue")


class Request(NamedTuple):
    words: qsub.Words
    name: str
    text: str
    head: script.Head

    @property
    def wants_guests(self) -> bool:
        return self.words.wants_guests or bool(self.head.vm or self.head.guest)

    @property
    def options(self) -> list[qsub.Option]:
        """The command line's come last, and so win."""
        return [*self.head.options, *self.words.options]

    def has(self, letter: str) -> bool:
        return qsub.last(self.options, letter) is not None


class Submission(NamedTuple):
    command: list[str]
    """All but the path of the wrapper, which comes last."""
    wrapper: str
    notices: tuple[str, ...] = ()
    if_refused: tuple[str, ...] = ()
    """What to add if the command fails, since it cannot name the script's lines."""


def guest_flags(request: Request) -> list[str]:
    """`--guest` and `--vm` for a job that starts in another folder, with another environment."""
    lists = [(os.environ.get("OSVHPC_VM", ""), "OSVHPC_VM"), *request.head.vm]
    if keep := os.environ.get("KEEP_VM_ALIVE"):
        lists.insert(0, (f"keep_alive={keep}", "KEEP_VM_ALIVE"))
    lists += [(text, "-vm") for text in request.words.vm]
    if any(mixed.split(text) for text, _ in lists):
        nodes = shapes.asked(request.options, request.head.slurms)
        lists = [(shapes.counted(it, at, nodes) if mixed.split(it) else it, at) for it, at in lists]
    items = [item for text, place in lists for item in settings.anchored(text, place, os.getcwd())]
    guest = request.words.guest or request.head.guest
    return [*([f"--guest={guest}"] if guest else []), *(f"--vm={item}" for item in items)]


def load(flags: list[str]) -> Settings:
    pairs = [flag.partition("=")[::2] for flag in flags]
    return settings.load(dict(pairs).get("--guest"), [text for key, text in pairs if key == "--vm"])


def check(request: Request, chosen: Settings) -> None:
    """Refuses now what would otherwise fail after a wait in the queue."""
    for key in _FILES:
        if (path := getattr(chosen.vm, key)) and not os.path.isfile(path):
            raise UsageError(f"{key}={path} is not a file", "check the path")
    for path in (each.vm.vcpu_pinning for each in mixed.each(chosen)):
        if os.path.isabs(path) and not os.path.isfile(path):
            raise UsageError(f"vcpu_pinning={path} is not a file", "give on, off, auto or a file")
    if chosen.chunks and "pack" in chunks.placement(request.options):
        raise UsageError("place=pack puts chunks with unlike guests on one node", "write scatter")
    for part in qsub.resources(request.options).get("nodes", "").split("+"):
        try:
            if (host := part.partition(":")[0]) and not host.isdecimal():
                limits.require_host(chosen.site, host)
        except OsvhpcError as error:
            raise UsageError(error.message, error.hint) from None
    if chosen.vm.fabric == "tap" and not chosen.site.bridge:
        raise UsageError("fabric=tap: this site has no bridge for guests", "leave fabric out")


def _cores_notice(cores: int, chosen: Settings) -> str | None:
    unpinned = chosen._replace(vm=chosen.vm._replace(vcpu_pinning="off"))
    guests = sizing.plan(cores, sizing.Hardware(tuple(range(cores)), 0, {}), unpinned, ours=True)
    theirs, io = len({cpu for guest in guests for cpu in guest.cpus}), len(guests[0].io_cpus)
    split = f"guests get {theirs}, I/O {io} and the host {cores - theirs - io}"
    return f"of {cores} cores on a node, {split}" if theirs < cores else None


def cores_notices(request: Request, chosen: Settings) -> list[str]:
    """Plans a node of each size asked for, which also refuses a request that cannot fit."""
    try:
        parts = chunks.read(request.options)
    except UsageError:
        return []  # the batch system may know forms that we do not
    if not (given := chunks.source(request.options)) or not re.search("ppn=|ncpus=", given.value):
        return []
    kinds = mixed.each(chosen)
    if len(kinds) not in (1, len(parts)):
        return []
    sizes = zip((each.cpus or 0 for each in parts), itertools.cycle(kinds))
    found = (_cores_notice(cores, kind) for cores, kind in sizes if 0 < cores <= _MOST_CORES)
    return list(dict.fromkeys(filter(None, found)))


def _settings_in_environment() -> dict[str, str]:
    """A Torque job has none of our environment, yet must run with the settings just checked."""
    found = {name: os.environ.get(name, "") for name in (*_PLACES, *_XDG)}
    found |= {name: os.path.abspath(found[name]) for name in _PLACES if found[name]}
    for key, read in SECTIONS[""].items():
        if text := os.environ.get(name := f"OSVHPC_{key.upper()}"):
            value = read(text.strip(), ".")
            found[name] = value if isinstance(value, str) else text
    return {name: value for name, value in found.items() if value}


def hook_word(task: wrapper.Task, chosen: Settings) -> str:
    vm = chosen.vm
    taps, ramdisk = vm.fabric in (None, "tap"), vm.fs_type == "ramdisk"
    guests = vm.vms_per_node
    if len(wishes := {each.vm.vms_per_node for each in mixed.each(chosen)}) > 1:
        # A hook does not know its node's chunk, so it prepares for the largest, and boots none.
        guests = max(_MOST_NUMA_NODES if isinstance(each, str) else each for each in wishes)
    request = hook_request.HookRequest(task.flags or [], task.env, guests, taps, ramdisk)
    return hook_request.encode(request._replace(complete=not chosen.chunks))


def task_of(request: Request, flags: list[str] | None) -> wrapper.Task:
    is_shell = request.has("I") and not request.has("x")
    shell = (qsub.last(request.options, "S") or "").partition(",")[0].partition("@")[0]
    return wrapper.Task(
        name=request.name,
        script=None if is_shell else request.head.runnable(request.text),
        arguments=request.words.operands[1:],
        shell=shell or None,
        flags=flags,
        env=_settings_in_environment(),
        folder=None,
    )


def for_torque(program: str, request: Request, flags: list[str], chosen: Settings) -> Submission:
    task = task_of(request, flags)
    if counts := [each.nodes for each in chosen.chunks]:
        task = task._replace(chunks=shapes.marks(request.options, counts))
    other = [qsub.resources(request.options).get("other"), hook_word(task, chosen)]
    command = [program, *request.words.passed]
    if not (request.has("d") or request.has("w")) and _ODD.search(here := os.getcwd()):
        # Torque cuts the folder at a comma, and expands it as a shell would to deliver output.
        task = task._replace(env=task.env | {"PBS_O_WORKDIR": here})
        escaped = _ODD.sub(r"\\\g<0>", here)
        for letter in "oe" if here.isascii() and ":" not in here else "":  # qsub takes no others
            command += [] if request.has(letter) else [f"-{letter}", f"{escaped}/"]
    command += ["-l", "other=" + ":".join(filter(None, other))]
    if request.has("I"):  # qsub sends no script then, but can run one from the home
        command += ["-x"]
    return Submission(command, wrapper.render(task, request.head.lines))
