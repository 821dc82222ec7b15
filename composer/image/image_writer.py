"""Plans a bootable image from its contents, checks it, and writes it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from osvhpc import __version__
from osvhpc.composer.elf import elf_file
from osvhpc.composer.formats import osv_disk, qcow2, rofs
from osvhpc.composer.image import boot_script, contents, link_check, record
from osvhpc.composer.image.contents import Contents
from osvhpc.composer.image.record import Part, Record
from osvhpc.core.errors import NotFoundError, OsvhpcError, UsageError
from osvhpc.core.files import Identity, replacing
from osvhpc.packages.kernels import osv_kernels
from osvhpc.packages.kernels.osv_kernels import Kernel
from osvhpc.packages.mpm import cmdline
from osvhpc.packages.mpm.cmdline import Command
from osvhpc.packages.mpm.file_tree import follow
from osvhpc.packages.mpm.manifest import BOOTSTRAP, Notify
from osvhpc.packages.resolve import config_sets, tree_merge

KERNEL_OPTIONS = ("--rootfs=rofs", "--power-off-on-abort", "--noinit")
_OURS_TO_GIVE = re.compile(r"--(rootfs|nomount|nopivot|noinit|noshutdown|power-off-on-abort)\b")
_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_LIBNFS = re.compile(r".*/libnfs\.so\.(\d+)")
_LAST_LIBNFS = 14  # libnfs 6 changed its calls
_USUAL_FILES = {
    "/etc/hosts": b"127.0.0.1 localhost osv.local\n",  # the second is OSv's own host name
    "/etc/passwd": b"root:x:0:0:root:/:/bin/false\n",
    "/etc/group": b"root:x:0:\n",
}


@dataclass(frozen=True)
class Options:
    """What the user gave to `osvhpc compose`."""

    run: str | None = None
    boot: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    allow_missing: bool = False


@dataclass(frozen=True)
class Plan:
    loader: Path
    command_line: str
    entries: dict[str, rofs.Entry]
    record: Record


def _parts(found: Contents, entries: Mapping[str, rofs.Entry]) -> Iterator[Part]:
    owned: dict[str, dict[str, rofs.Entry]] = {}
    for path, item in found.tree.items():
        owned.setdefault(item.package, {})[path] = entries[path]
    stored = [(p.name, p.version, p.sha256) for p in found.resolution.packages if p.sha256]
    for name, version, sha256 in (*stored, *((*each, None) for each in found.loose.items())):
        own = owned.get(name, {})
        sizes = [each.identity.size for each in own.values() if isinstance(each, rofs.Copy)]
        yield Part(name, version, sha256 or contents.digest(own), sum(sizes), len(sizes))


def _file_part(name: str, version: str, path: Path, sha256: str = "") -> Part:
    sha256 = sha256 or hashlib.sha256(path.read_bytes()).hexdigest()
    return Part(name, version, sha256, path.stat().st_size, 1)


def _boot_line(found: Contents, options: Options) -> str:
    for name in options.boot:
        config_sets.commands(found.resolution, name)  # refuses an unknown set
    return (
        options.run if options.run is not None else contents.boot_line(options.boot) or found.boot
    )


def _libnfs(found: Contents) -> str:
    for path in found.tree:
        if (match := _LIBNFS.fullmatch(path)) and int(match[1]) <= _LAST_LIBNFS:
            return path
    raise OsvhpcError("the nfs package has no libnfs 4 or 5", "build it on a host that has one")


def _programs(found: Contents, made: Record, listed: Iterable[Command]) -> dict[str, str]:
    """The programs that the image is meant to run, each with its library path."""
    usual = boot_script.environment(made, made.env)
    programs = {}
    mounted: list[str] = []
    for command in listed:
        env = boot_script.environment(made, command.env)
        if (words := boot_script.mount_words(command)) is not None:
            if "nfs" not in made.features:
                raise UsageError(f"{command.argv[0]} needs the nfs package", "add nfs to `require`")
            mounted += [f"{folder.rstrip('/')}/" for folder in cmdline.expand(words, env)[-1:]]
        elif argv := cmdline.expand(command.argv, env):
            cwd = command.cwd or "/"
            if path := boot_script.find_program(found.tree, argv[0], env["PATH"], cwd):
                programs[path] = env.get(boot_script.LIBRARY_PATH, "")
            elif argv[0] in boot_script.BUILT_IN:
                continue
            elif not posixpath.join(cwd, argv[0]).startswith(tuple(mounted)):
                programs[argv[0]] = ""
    others = [follow(found.tree, path) for path in made.provides.values()]
    for path, item in found.tree.items():
        if item.executable and item.package in found.loose and _is_program(str(item.source)):
            others.append(path)
    return dict.fromkeys(others, usual.get(boot_script.LIBRARY_PATH, "")) | programs


def _is_program(source: str) -> bool:
    try:
        return bool(elf_file.facts(source).interpreter)
    except elf_file.BadElfError:
        return False


def _check(
    found: Contents, programs: Mapping[str, str], kernel: Kernel, lenient: bool, notify: Notify
) -> None:
    problems = []
    for path, library_path in programs.items():
        if path not in found.tree or not found.tree[path].source:
            problems.append(f"the program {path} is not in the image")
            continue
        for lack in link_check.lacks(found.tree, path, library_path.split(":"), kernel.elf):
            # Published packages import many functions that they never call: only a notice.
            if lack.fatal or found.tree[lack.path].package in found.loose:
                problems.append(f"{lack.path} {lack.message}")
            else:
                notify(f"{lack.path} {lack.message}")
    if problems and not lenient:
        raise NotFoundError(
            "\n  ".join(dict.fromkeys(problems)),
            "add the file, or its package to `require` (a Linux program needs glibc); "
            "--allow-missing composes the image all the same",
        )
    for problem in problems:
        notify(problem)


def _command_line(listed: Sequence[Command]) -> str:
    given = dict.fromkeys(option for command in listed for option in command.kernel_options)
    theirs = [re.sub(r"[\\\s]", r"\\\g<0>", o) for o in given if not _OURS_TO_GIVE.match(o)]
    return " ".join((*KERNEL_OPTIONS, *theirs, record.RUNTIME))


def _record(
    found: Contents,
    options: Options,
    entries: Mapping[str, rofs.Entry],
    kernel: Kernel,
    runtime: Path,
) -> Record:
    environment = found.resolution.environment | found.environment
    if found.library_path:
        folders = (environment.get(boot_script.LIBRARY_PATH), *found.library_path)
        environment[boot_script.LIBRARY_PATH] = ":".join(filter(None, folders))
    path = dict.fromkeys((*map(posixpath.dirname, found.provides.values()), *found.path, *_PATH))
    return Record(
        format=record.FORMAT,
        kernel=_file_part("osv", kernel.version, kernel.elf, kernel.sha256),
        runtime=_file_part("osvhpc", __version__, runtime),
        packages=tuple(_parts(found, entries)),
        features=tuple(sorted(found.resolution.features)),
        boot=_boot_line(found, options),
        env=dict(options.env),
        environment=environment,
        defaults={"PATH": ":".join(path), "HOME": "/", **options.defaults},
        provides=found.provides,
    )


def _sets(made: Record, paths: Iterable[str], read: boot_script.Reader) -> dict[str, bytes]:
    """For a `runscript` from cloud-init or REST. A faulty set matters only if it is booted."""
    found = {}
    for path in paths:
        with contextlib.suppress(UsageError):
            steps = boot_script.later_steps(made, path, read)
            found[record.SETS + path] = boot_script.encode(steps)
    return found


def plan(found: Contents, options: Options, kernel: Kernel, runtime: Path, notify: Notify) -> Plan:
    loader = kernel.folder / osv_kernels.DISK_HEAD
    if not loader.is_file():
        raise OsvhpcError(
            f"kernel {kernel.name} came without {osv_kernels.DISK_HEAD}, so no disk can boot it",
            "import it again, from a whole release or a built OSv tree",
        )
    if item := found.tree.get(record.OWN_FOLDER):
        raise UsageError(f"{item.package} has {record.OWN_FOLDER}, which is osvhpc's", "rename it")
    for path in osv_disk.MOUNT_POINTS:
        if (item := found.tree.get(path)) and item.kind != "folder":
            raise UsageError(f"{item.package} has {path} as a {item.kind}", "make it a folder")
    for path, source in sorted(kernel.bootstrap_files().items()):
        found.add(path, source, BOOTSTRAP)
    entries = contents.entries(found.tree)
    made = _record(found, options, entries, kernel, runtime)
    run_files = config_sets.run_files(found.resolution, found.tree)

    def read(path: str) -> bytes | None:
        item = tree_merge.locate(found.tree, path)
        return run_files.get(path, item.source.read_bytes() if item and item.source else None)

    listed = boot_script.init_commands(found.tree, made.env, read)
    listed += boot_script.commands(made.boot, made.env, read)
    _check(found, _programs(found, made, listed), kernel, options.allow_missing, notify)
    serves = [("rest", "")] if "rest" in made.features else []
    script = (*boot_script.opening(made), *serves, *boot_script.steps(made, listed))
    own: dict[str, rofs.Entry] = {
        **run_files,
        **_sets(made, run_files, read),
        "/etc/fstab": osv_disk.FSTAB,
        record.RECORD: made.dump(),
        record.SCRIPT: boot_script.encode(script),
        record.RUNTIME: runtime.read_bytes(),
        record.KERNEL: rofs.Copy(str(kernel.elf), Identity.of(kernel.elf)),
    }
    if "nfs" in made.features:
        own[record.LIBNFS] = rofs.Link(_libnfs(found))
    usual = {follow(found.tree, path): text for path, text in _USUAL_FILES.items()}
    return Plan(loader, _command_line(listed), {**usual, **entries, **own}, made)


def write_to(planned: Plan, path: Path, form: str) -> None:
    head = osv_disk.bootable(planned.loader.read_bytes(), planned.command_line)
    with path.open("wb") as out:
        out.seek(qcow2.CLUSTER if form == "qcow2" else 0)
        size = osv_disk.append(planned.entries, out, head)
        if form == "qcow2":
            qcow2.wrap(out, size)


def write(planned: Plan, output: Path, form: str) -> None:
    """OUTPUT is the whole image, or as it was."""
    with replacing(Path(os.path.realpath(output))) as partial:
        try:  # a file with no name leaves nothing behind if we are killed
            fd = os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except OSError:
            write_to(planned, partial, form)
            return
        with open(fd, "wb"):
            write_to(planned, nameless := Path(f"/proc/self/fd/{fd}"), form)
            os.link(nameless, partial, src_dir_fd=fd)  # src_dir_fd makes Python use linkat
