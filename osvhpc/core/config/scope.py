"""Where each setting acts: under which commands, and in which kinds of guest.

A setting that was asked for and cannot act is refused. One that is only a default from a config
file is left out instead, since that file serves every kind of job.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from osvhpc.core.config import limits, mixed
from osvhpc.core.config.options import SECTIONS, Settings
from osvhpc.core.errors import UsageError

ONE_SHOT, JOB, VSUB, RUN = COMMANDS = ("one-shot", "job", "vsub", "run")
"""ONE_SHOT is `osvhpc exec`, and an `osvhpc mpirun` that does not have to start a job."""
OSV, IMAGE, BUILTIN, CLOUD = KINDS = ("osv", "image", "builtin", "cloud")
"""OSv with the host's software, a composed image, the built-in Linux guest, and a cloud disk."""

_LAUNCHES, _SCRIPTS, _NOWHERE = (ONE_SHOT, JOB, VSUB), (JOB, VSUB), ()
_ON_OSV, _ON_LINUX = (OSV, IMAGE), (BUILTIN, CLOUD)
_UNSET = Settings()


def _value(settings: Settings, key: str) -> object:
    return getattr(settings.vm if key in SECTIONS["vm"] else settings, key)


class Rule:
    """KEYS act only under COMMANDS in KINDS, and under the command ALSO_UNDER. The rule concerns
    a key that differs from its built-in default, in settings for which WHEN is true."""

    def __init__(
        self,
        keys: str,
        reason: str,
        cure: str,
        *,
        commands: Collection[str] = COMMANDS,
        kinds: Collection[str] = KINDS,
        also_under: str | None = None,
        when: Callable[[Settings], object] = lambda _: True,
    ) -> None:
        self.keys, self.reason, self.cure = keys.split(), reason, cure
        self.commands, self.kinds, self.also_under, self.when = commands, kinds, also_under, when

    def allows(self, command: str, kinds: Collection[str]) -> bool:
        fits = command in self.commands and any(kind in self.kinds for kind in kinds)
        return fits or command == self.also_under


def _lacks_iocm(settings: Settings) -> bool:
    return not settings.vm.iocm and "iocm" not in settings.site.features_off


def _lacks_unclot(settings: Settings) -> bool:
    vm = settings.vm
    is_off = vm.unclot is False or (vm.unclot is None and vm.vms_per_node != 1)
    return is_off and "unclot" not in settings.site.features_off


_NOT_IN_A_SANDBOX: tuple[tuple[str, str, Callable[[Settings], object]], ...] = (
    ("checkpoint restore", "cannot be saved", lambda s: s.vm.sandbox),
    ("orted", "keeps the launcher outside", lambda s: s.vm.sandbox),
    ("share_by", "has its files by FUSE", lambda s: s.vm.sandbox and s.vm.share_by != "fuse"),
    ("network", "reaches no network", lambda s: s.vm.sandbox and s.network == "outbound"),
    ("fabric", "has no socket on the host", lambda s: s.vm.sandbox and s.vm.fabric == "host"),
)
_RUN_ALONE = "`osvhpc run` boots one guest, outside any job"
_USE_IMG = "use `osvhpc exec --vm img=IMAGE` or `osvhpc mpirun --vm img=IMAGE`"
_USE_LINUX = "give --guest linux, or a cloud disk as img="
_USE_CLOUD_JOB = "use vsub or `osvhpc job run`, with a cloud disk as img="
_USE_JOB = "use vsub or `osvhpc job run`"

EVERYWHERE = ("ram", "vcpus", "arch", "hypervisor", "accel", "qemu", "boot_timeout")
"""The keys that act under every command and in every guest."""
RESOURCES = (
    *("kernel", "linux_kernel", "mpirun", "image_timeout"),
    *("cache_size", "repositories", "sample_interval", "batch"),
)
"""The keys that ask nothing of a job. Each describes one thing, and acts whenever that is used."""
RULES = (
    # `osvhpc run`
    Rule("img", "`osvhpc run` boots the image that is its argument", _USE_IMG, commands=_LAUNCHES),
    Rule(
        "guest",
        "`osvhpc run` boots a composed image, which is OSv",
        "use `osvhpc exec`",
        commands=_LAUNCHES,
        when=lambda s: s.guest != "osv",
    ),
    Rule(
        "distro",
        "`osvhpc run` boots a composed image, which is OSv",
        "use `osvhpc exec`",
        commands=_LAUNCHES,
        when=lambda s: s.vm.distro != "osv",
    ),
    Rule(
        "share",
        "`osvhpc run` shows an image none of the host's folders",
        f"use NFS, or {_USE_IMG}",
        commands=_LAUNCHES,
    ),
    Rule(
        "vms_per_node fabric vrdma unclot_shmem huge_pages iocm iocm_min_cores iocm_max_cores",
        _RUN_ALONE,
        _USE_IMG,
        commands=_LAUNCHES,
    ),
    Rule("unclot", _RUN_ALONE, _USE_IMG, commands=_LAUNCHES, when=lambda s: s.vm.unclot),
    Rule(
        "vcpu_pinning",
        _RUN_ALONE,
        _USE_IMG,
        commands=_LAUNCHES,
        when=lambda s: s.vm.vcpu_pinning != "off",
    ),
    # Saving
    Rule(
        "checkpoint restore",
        "a composed image cannot be saved for a later job",
        "run the host's program, or one in root=",
        commands=_LAUNCHES,
        kinds=(OSV, BUILTIN, CLOUD),
    ),
    Rule(
        "checkpoint restore",
        "a cloud disk is saved only with a job script that runs in it",
        _USE_JOB,
        commands=_SCRIPTS,
        when=lambda s: s.vm.img or s.vm.distro not in (None, "osv"),
    ),
    Rule(
        "checkpoint restore",
        "with share_by=9p or fabric=host, part of the job's state cannot be saved",
        "leave that out",
        commands=_NOWHERE,
        when=lambda s: s.vm.share_by == "9p" or s.vm.fabric == "host",
    ),
    # Jobs with a script
    Rule(
        "fs_type",
        "only a job script's cloud disks have files to put on a ram disk",
        _USE_CLOUD_JOB,
        commands=_SCRIPTS,
        kinds=(CLOUD,),
        when=lambda s: s.vm.fs_type == "ramdisk",
    ),
    Rule(
        "spare_nodes orted",
        "it needs guests that are up before mpirun starts",
        f"{_USE_JOB}, or `osvhpc mpirun` with no list of hosts and no cloud disk",
        commands=_SCRIPTS,
    ),
    Rule("keep_alive", "it holds a submitted job open", "use vsub", commands=(VSUB,)),
    Rule("requeue", "it asks a batch system for another allocation", "use vsub", commands=(VSUB,)),
    Rule(
        "requeue",
        "only the ranks of a script on the host, in OSv or the built-in Linux, are carried on",
        "leave out img= and distro=",
        kinds=(OSV, BUILTIN),
    ),
    Rule(
        "requeue",
        "with share_by=9p, fabric=host, orted=guest, restore or keep_alive, a job cannot go on",
        "leave that out",
        commands=_NOWHERE,
        when=lambda s: (
            (s.vm.share_by == "9p" or s.vm.fabric == "host" or s.vm.orted == "guest")
            or (s.vm.restore or s.vm.keep_alive)
        ),
    ),
    # Kinds of guest
    Rule(
        "orted",
        "neither the built-in Linux guest nor a composed image can run Open MPI's daemon",
        "give --guest osv, without img=",
        kinds=(OSV, CLOUD),
    ),
    Rule(
        "network",
        "a rank on OSv opens its sockets on the host",
        _USE_LINUX,
        kinds=_ON_LINUX,
        also_under=RUN,  # which has no rank proxy
        when=lambda s: s.network == "none",
    ),
    Rule(
        "root",
        "an image or a cloud disk brings its own software",
        "leave out img= and distro=",
        commands=_LAUNCHES,
        kinds=(OSV, BUILTIN),
    ),
    Rule(
        "sandbox",
        "only ranks on OSv or in the built-in Linux guest can be confined",
        "leave out img= and distro=",
        commands=_LAUNCHES,
        kinds=(OSV, BUILTIN),
    ),
    Rule("share_by", "it is for Linux guests", _USE_LINUX, kinds=_ON_LINUX),
    Rule(
        "vm_prologue vm_epilogue",
        "it runs as root in a Linux guest",
        _USE_LINUX,
        kinds=_ON_LINUX,
    ),
    Rule("metadata", "it is for cloud disks and images", "give img= too", kinds=(IMAGE, CLOUD)),
    Rule("disk", "it is for cloud disks", "give one as img=", kinds=(CLOUD,)),
    Rule(
        "fabric",
        "only ranks on OSv can use the host's sockets as the job's network",
        "give --guest osv",
        kinds=_ON_OSV,
        when=lambda s: s.vm.fabric == "host",
    ),
    Rule(
        "unclot unclot_shmem",
        "guests that boot a cloud disk share no memory with each other",
        "leave img= out, or give vms_per_node=1",
        kinds=(*_ON_OSV, BUILTIN),
        when=lambda s: s.vm.unclot and s.vm.vms_per_node != 1,
    ),
    # Keys that depend on another
    *(
        Rule(keys, f"a sandbox {reason}", "give sandbox=false", commands=_NOWHERE, when=when)
        for keys, reason, when in _NOT_IN_A_SANDBOX
    ),
    Rule(
        "share_by",
        "a root's files reach a Linux guest by FUSE",
        "give root=/",
        commands=_NOWHERE,
        when=lambda s: s.vm.root and s.vm.share_by != "fuse",
    ),
    Rule(
        "orted",
        "a root's launcher runs on the host",
        "give root=/",
        commands=_NOWHERE,
        when=lambda s: s.vm.root,
    ),
    Rule(
        "iocm_min_cores iocm_max_cores",
        "iocm is off",
        "give iocm=true too",
        commands=_NOWHERE,
        when=_lacks_iocm,
    ),
    Rule(
        "unclot_shmem",
        "unclot is off",
        "give unclot=true too",
        commands=_NOWHERE,
        when=_lacks_unclot,
    ),
    Rule(
        "share",
        "share_by=none shares no folders",
        "give another share_by",
        commands=_NOWHERE,
        when=lambda s: s.vm.share_by == "none",
    ),
    Rule(
        "vrdma",
        "with fabric=host, guests have no adapter for the job's network",
        "give another fabric",
        commands=_NOWHERE,
        when=lambda s: s.vm.fabric == "host",
    ),
)


def _broken(settings: Settings, command: str, kinds: Collection[str]) -> Iterator[tuple[str, Rule]]:
    for rule in RULES:
        if not rule.allows(command, kinds):
            for key in rule.keys:
                if _value(settings, key) != _value(_UNSET, key) and rule.when(settings):
                    yield key, rule


def _without(settings: Settings, key: str) -> Settings:
    default: dict[str, Any] = {key: _value(_UNSET, key)}
    if key in SECTIONS["vm"]:
        return settings._replace(vm=settings.vm._replace(**default))
    return settings._replace(**default)


def _words(settings: Settings, key: str, rule: Rule) -> str:
    return f"{key}={limits.shown(key, _value(settings, key))} cannot act here: {rule.reason}"


def apply(
    settings: Settings, command: str, kinds: Collection[str], notify: Callable[[str], object]
) -> Settings:
    """SETTINGS without the defaults that cannot act under COMMAND in any of KINDS. It refuses such
    a key that was asked for, and tells NOTIFY of one from the user's own file."""
    if settings.chunks and command not in _SCRIPTS:
        raise UsageError(
            "a + in --vm cannot act here: only a job with a script has nodes of several kinds",
            f"leave it out, or {_USE_JOB}",
        )
    for other in mixed.each(settings)[1:]:
        apply(other._replace(chunks=()), command, kinds, lambda _: None)
    while found := next(_broken(settings, command, kinds), None):
        key, rule = found
        if key in settings.asked or key == "sandbox":  # a default that protects is never dropped
            raise UsageError(_words(settings, key, rule), f"leave it out, or {rule.cure}")
        if key in settings.users_defaults:
            notify(f"your config.yaml's {_words(settings, key, rule)}")
        settings = _without(settings, key)
    return settings


def against(settings: Settings, command: str, kind: str) -> str | None:
    """Why another kind of guest should be chosen in place of KIND, if there is a choice."""
    for key, rule in _broken(settings, command, (kind,)):
        if key in settings.asked or key in SECTIONS["vm"]:
            return f"{key}={limits.shown(key, _value(settings, key))} is set, and {rule.reason}"
    return None


def require_same(wanted: Settings, jobs: Settings) -> None:
    """For a launch inside a job, whose guests already have the JOBS settings."""
    pairs = zip(mixed.each(wanted), itertools.cycle(mixed.each(jobs)))
    for (own, theirs), key in itertools.product(pairs, SECTIONS["vm"]):
        if (value := _value(own, key)) != _value(theirs, key):
            raise UsageError(
                f"{key}={limits.shown(key, value)} cannot act here: the job's guests are up",
                "leave it out, or give it to vsub or `osvhpc job run`",
            )
