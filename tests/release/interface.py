"""Prints, as JSON, the commands, options and public Python API of the osvhpc that runs it.

It finds the commands through the installed scripts and their help, as a user does."""

import contextlib
import importlib.metadata
import inspect
import io
import json
import re
import sys


def _help(words):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name=words[0])
    sys.argv = [*words, "--help"]
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.suppress(SystemExit):
        script.load()()
    return out.getvalue()


def commands(*words):
    """Each command, and each command with each of its options and their choices."""
    name, (usage, _, listing) = " ".join(words), _help(words).partition("\nCommands:\n")
    yield name
    for flags in re.findall(r"^  (-\S+(?: \S+)*)", usage, re.M):
        for flag in re.findall(r"(?<![\w-])--?[A-Za-z][\w-]*", flags):
            yield f"{name} {flag}"
            for choices in re.findall(r"[\w-]+(?:\|[\w-]+)+", flags):
                yield from (f"{name} {flag} {choice}" for choice in choices.split("|"))
    for command in re.findall(r"^  ([\w-]+)", listing, re.M):
        yield from commands(*words, command)


def python_api():
    from plm_osvrest import apps, client

    found = {f"apps.{name}": getattr(apps, name) for name in dir(apps) if name[0] != "_"}
    found = {name: f for name, f in found.items() if getattr(f, "__module__", "") == apps.__name__}
    for owner in (client.RestClient, client.RestError):
        for name, function in inspect.getmembers(owner, inspect.isfunction):
            if name[0] != "_" or name.endswith("__"):
                found[f"{owner.__name__}.{name}"] = function
    return {
        name: {
            "async": inspect.iscoroutinefunction(function),
            "parameters": list(map(str, _without_types(function))),
        }
        for name, function in found.items()
    }


def _without_types(function):
    return (p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values())


if __name__ == "__main__":
    found = [line for script in ("osvhpc", "vmgr", "vsub") for line in commands(script)]
    print(json.dumps({"commands": found, "python": python_api()}))
