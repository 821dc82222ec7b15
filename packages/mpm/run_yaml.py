"""Reads meta/run.yaml. A set of any runtime becomes a boot command, or variables for its base."""

from __future__ import annotations

import re
from dataclasses import dataclass

from osvhpc.core.config.yamlfile import YamlNode
from osvhpc.packages.mpm import cmdline, versions, yaml_keys
from osvhpc.packages.mpm.yaml_keys import Keys

_OWN_KEYS = {
    "native": ("bootcmd",),
    "java": ("main", "args", "classpath", "jvm_args", "xms", "xmx"),
    "node": ("main", "args", "node_args", "shell"),
    "python": ("main", "args", "python_args", "shell"),
}
_BASES = {
    "java": ("openjdk8-zulu-compact1", "java"),
    "node": ("node-4.4.5", "node"),
    "python": ("python-2.7", "python"),
}
# An interpreter's options when a set gives none, and what starts its shell.
_INTERPRETERS = {"node": ("--", ""), "python": ("-O", "-")}
_YES, _NO = ("true", "yes", "on"), ("false", "no", "off")


@dataclass(frozen=True)
class RunSet:
    bootcmd: str
    """Empty if it has a base."""
    base: tuple[str, str] | None
    """A package, and a set of that package."""
    env: dict[str, str]
    place: str


@dataclass(frozen=True)
class RunFile:
    runtime: str
    sets: dict[str, RunSet]
    defaults: tuple[str, ...]
    place: str
    """Where the defaults are given."""

    @property
    def implied(self) -> str | None:
        """The package that the runtime brings in, unless every set has another base."""
        package, _ = _BASES.get(self.runtime, (None, None))
        used = any(each.base and each.base[0] == package for each in self.sets.values())
        return package if used else None


def _set_name(name: str, node: YamlNode) -> str:
    if not re.fullmatch(r"\w[\w.+@:=-]{0,59}", name):
        raise node.fail(f"{name!r} cannot name a set", "use up to 60 letters, digits and . _ + -")
    return name


def _base(node: YamlNode) -> tuple[str, str] | None:
    if not (text := node.text("base")):
        return None
    package, _, name = (part.strip() for part in text.partition(":"))
    if not (versions.is_name(package) and name):
        raise node.fail(f"base cannot be {text!r}", 'write base: "PACKAGE:SET"')
    return package, _set_name(name, node)


def _arguments(given: dict[str, YamlNode], key: str) -> str:
    """A list keeps each item as one argument; plain text is several."""
    if isinstance(given[key].value, str):
        return given[key].text(key)
    return " ".join(map(cmdline.quote, yaml_keys.texts(given[key], key)))


def _java(given: dict[str, YamlNode], main: str) -> dict[str, str]:
    options = _arguments(given, "jvm_args")
    if main.endswith(".jar") and "-jar" not in options.split():
        options = f"{options} -jar".strip()
    return {
        "XMS": given["xms"].text("xms"),
        "XMX": given["xmx"].text("xmx"),
        "CLASSPATH": ":".join(yaml_keys.texts(given["classpath"], "classpath")) or "/",
        "JVM_ARGS": options or "-Dx=y",  # OSv would pass an empty argument
    }


def _variables(
    runtime: str, given: dict[str, YamlNode], node: YamlNode, *, usual: bool
) -> dict[str, str]:
    """What the runtime's keys mean to its base package. USUAL is false for a base of one's own."""
    main = given["main"].text("main")
    values = {"MAIN": cmdline.quote(main) if main else "", "ARGS": _arguments(given, "args")}
    shell = given.get("shell", YamlNode(None, node.place))
    is_shell = shell.value is not None and yaml_keys.choice(shell, "shell", _YES + _NO) in _YES
    if is_shell and any(values.values()):
        raise shell.fail("a shell has no main and no args", "remove them, or `shell`")
    if usual and not (main or is_shell):
        raise node.fail("the set has no main", "add a line `main: ...`")
    if runtime == "java":
        values |= _java(given, main) if main else {}
        return {name: value for name, value in values.items() if value}
    options, shell_main = _INTERPRETERS[runtime]
    own_options = _arguments(given, f"{runtime}_args")
    values[f"{runtime.upper()}_ARGS"] = own_options or (options if usual else "")
    given_values = {name: value for name, value in values.items() if value}
    return given_values | ({"MAIN": shell_main, "ARGS": ""} if is_shell else {})


def _read_set(runtime: str, name: str, node: YamlNode, reader: Keys) -> RunSet:
    has_base = node.mapping(name).get("base", YamlNode(None, "")).value
    needed = ("bootcmd",) if runtime == "native" and not has_base else ()
    given = reader.read(node, f"the set {name}", (*_OWN_KEYS[runtime], "env", "base"), needed)
    base, env = _base(given["base"]), yaml_keys.variables(given["env"], "env")
    if runtime != "native":
        env = _variables(runtime, given, node, usual=base is None) | env
        return RunSet("", base or _BASES[runtime], env, node.place)
    bootcmd = given["bootcmd"].text("bootcmd")
    if base and bootcmd:
        reader.notify(f"{given['bootcmd'].place}: bootcmd is ignored, since the set has a base")
    if not (base or bootcmd):
        raise node.fail(f"the set {name} has no bootcmd", "add a line `bootcmd: ...`")
    return RunSet("" if base else bootcmd, base, env, node.place)


def read(node: YamlNode, reader: Keys) -> RunFile | None:
    """None for a file that holds only comments."""
    if node.value is None:
        return None
    known = ("runtime", "config_set", "config_set_default")
    given = reader.read(node, "the file", known, ("runtime",))
    runtime = yaml_keys.choice(given["runtime"], "runtime", list(_OWN_KEYS))
    sets = {
        _set_name(name, child): _read_set(runtime, name, child, reader)
        for name, child in given["config_set"].mapping("config_set").items()
    }
    default = given["config_set_default"]
    names = ",".join(yaml_keys.texts(default, "config_set_default")).split(",")
    defaults = tuple(_set_name(name.strip(), default) for name in names if name.strip())
    if not (sets or defaults):
        raise given["config_set"].fail("there is no set", "indent one under `config_set:`")
    return RunFile(runtime, sets, defaults, default.place)
