"""The configuration sets of a resolution: their bases, their files in /run, and their commands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import UsageError, suggestion
from osvhpc.packages.mpm import cmdline
from osvhpc.packages.mpm.cmdline import Command, expand
from osvhpc.packages.mpm.manifest import BOOTSTRAP, silent
from osvhpc.packages.mpm.run_yaml import RunSet
from osvhpc.packages.resolve import recipe_catalog, tree_merge
from osvhpc.packages.resolve.resolver import Resolution

__all__ = ["Command", "command_line", "commands", "default_sets", "expand", "run_files"]
_BOOTSTRAP_SETS = {
    "sleep": RunSet("/bin/sleep.so $SLEEP_SECONDS", None, {"SLEEP_SECONDS": "-1"}, BOOTSTRAP),
    "hello_world": RunSet("/bin/echo.so Hello World", None, {}, BOOTSTRAP),
    "report_ready": RunSet(r"/bin/echo.so \n--- OSV REPORTING READY ---", None, {}, BOOTSTRAP),
}
"""Every image that Capstan composed had these. The runtime has their programs built in."""


def _sets(resolution: Resolution) -> dict[str, RunSet]:
    """Of two sets with one name, the later package's wins."""
    runs = (package.run for package in resolution.packages if package.run)
    return _BOOTSTRAP_SETS | {name: each for run in runs for name, each in run.sets.items()}


def _choose(name: str, names: Iterable[str]) -> str:
    if name.startswith("format_volume"):
        return f"that set of {BOOTSTRAP} made a ZFS volume, and images have no ZFS; use NFS"
    return suggestion(name, known) if (known := sorted(names)) else "add one to meta/run.yaml"


def _base(resolution: Resolution, child: RunSet, owner: str, name: str) -> RunSet:
    packages = {package.name: package for package in resolution.packages}
    package = packages.get(resolution.renamed.get(owner, owner))
    package = package or packages.get(recipe_catalog.modern_name(owner) or "")
    if package:
        owner, sets = package.name, package.run.sets if package.run else {}
    elif owner == BOOTSTRAP:
        sets = _BOOTSTRAP_SETS
    else:
        cure = f"add {owner} to `require`"
        raise UsageError(f"{child.place}: the base {owner}:{name} is not in the image", cure)
    if name not in sets:
        raise UsageError(f"{child.place}: {owner} has no set {name}", _choose(name, sets))
    return sets[name]


def _script(resolution: Resolution, run_set: RunSet) -> str:
    env, chain, place = run_set.env, [], run_set.place
    while run_set.base:
        chain.append(":".join(run_set.base))
        if chain[-1] in chain[:-1]:
            raise UsageError(f"{place}: bases form a cycle: {' -> '.join(chain)}", "remove one")
        run_set = _base(resolution, run_set, *run_set.base)
        env = run_set.env | env
    names = sorted(env, key=lambda name: "$" in env[name])  # those that use others come last
    options = (cmdline.quote(f"--env={name}?={env[name]}") for name in names)
    return " ".join((*options, run_set.bootcmd))


def run_files(resolution: Resolution, tree: Mapping[str, tree_merge.Item]) -> dict[str, bytes]:
    """`/run/SET` for each set, holding `--env=NAME?=VALUE ... COMMAND`. Those that no package
    defines give way to what TREE has there."""
    sets = _sets(resolution)
    for name, each in _BOOTSTRAP_SETS.items():
        is_taken = f"/run/{name}" in tree or ("/run" in tree and tree["/run"].kind != "folder")
        if is_taken and sets[name] is each:
            del sets[name]
    return {f"/run/{name}": _script(resolution, sets[name]).encode() for name in sorted(sets)}


def default_sets(resolution: Resolution) -> list[str]:
    """The sets to boot, in order; empty if nothing says which.

    They are the top package's `config_set_default`, or else its only set. If it has no run.yaml,
    they are the default of the one package among those that it requires which has a default.
    """
    runs = {package.name: package.run for package in resolution.packages}
    tops = resolution.direct[""]
    if len(tops) == 1:
        run = runs[tops[0]]
        if run and not run.defaults:
            return list(run.sets) if len(run.sets) == 1 else []
        tops = tops if run else resolution.direct[tops[0]]
    offered = [run for name in tops if (run := runs[name]) and run.defaults]
    if len(offered) != 1:
        return []
    sets = _sets(resolution)
    for name in offered[0].defaults:
        if name not in sets:
            raise UsageError(f"{offered[0].place}: there is no set {name}", _choose(name, sets))
    return list(offered[0].defaults)


def command_line(
    resolution: Resolution, line: str, env: Mapping[str, str] | None = None
) -> list[Command]:
    """The commands of LINE, in which `runscript` may name a set's file or any file of the image.

    ENV is what the user has set; it wins over the sets' own values.
    """
    sets = {f"/run/{name}": each for name, each in _sets(resolution).items()}
    files: dict[str, tree_merge.Item] = {}

    def script(path: str) -> str | None:
        if path in sets:
            return _script(resolution, sets[path])
        files.update({} if files else tree_merge.merge(resolution, silent))
        item = tree_merge.locate(files, path)
        if not item or not item.source:
            return None
        if item.source.stat().st_size > yamlfile.MAX_BYTES:
            raise UsageError(f"{path} is too large for a script", "is it the right file?")
        return yamlfile.decode(item.source.read_bytes(), path)

    return cmdline.parse(line, env, script)


def commands(
    resolution: Resolution, set_name: str, env: Mapping[str, str] | None = None
) -> list[Command]:
    """What a set runs, with its bases applied. `expand` gives each command's final arguments."""
    sets = _sets(resolution)
    if set_name not in sets:
        raise UsageError(f"there is no set {set_name!r}", _choose(set_name, sets))
    return command_line(resolution, f"runscript /run/{set_name}", env)
