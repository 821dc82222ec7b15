"""Open MPI starts every rank through the agent that a variable names. What would take that
agent's place is refused, since the ranks would run on the host unannounced."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from osvhpc.core.errors import UsageError
from osvhpc.job.protocol import rendezvous

_PARAMETERS = ("orte_fork_agent", "odls_base_exec_agent")
_MCA_OPTIONS = ("mca", "gmca", "prtemca", "gprtemca")
_RUNTIME_OPTIONS = ("runtime-options", "rtos")


def _other_agent(arguments: list[str], env: Mapping[str, str]) -> str | None:
    for name, ours in rendezvous.fork_agent().items():
        if name in rendezvous.AGENTS and env.get(name, "") not in ("", ours):
            return name.partition("_MCA_")[2]
    for word, following in itertools.pairwise(arguments):
        option, equals, value = word.lstrip("-").partition("=")
        value = value if equals else following
        if not word.startswith("-"):
            continue
        if option in _MCA_OPTIONS and value in _PARAMETERS:
            return value
        # PRRTE takes any beginning of a directive's name for the name.
        directives = value.lower().split(",") if option in _RUNTIME_OPTIONS else []
        if option == "exec-agent" or any(d.startswith(("ex", "default-ex")) for d in directives):
            return "exec-agent"
    return None


def refuse_other_agents(arguments: list[str], env: Mapping[str, str]) -> None:
    if name := _other_agent(arguments, env):
        raise UsageError(
            f"osvhpc starts ranks through Open MPI's {name}, which is already set",
            "put that command in front of the program instead",
        )


def refuse_xterm(arguments: list[str], env: Mapping[str, str]) -> None:
    """Open MPI 4 starts xterm in place of the fork agent."""
    if env.get("OMPI_MCA_orte_xterm") or {"-xterm", "--xterm", "orte_xterm"} & {*arguments}:
        raise UsageError(
            "--xterm would start the ranks on the host",
            "write: mpirun --xterm ... osvhpc exec PROGRAM, without osvhpc's mpirun",
        )


def refuse_running_daemons(arguments: list[str]) -> None:
    if any(word.partition("=")[0] in ("--dvm", "-dvm") for word in arguments):
        raise UsageError(
            "--dvm uses daemons that are already running, and they would start ranks on the host",
            "leave it out, or write: mpirun --dvm ... osvhpc exec PROGRAM",
        )


def passed_variables(arguments: list[str]) -> dict[str, str]:
    """Tells a sandbox which variables -x names."""
    from osvhpc.guests.view import PASSED

    given = (value for word, value in itertools.pairwise(arguments) if word in ("-x", "--x"))
    return {PASSED: " ".join(text.partition("=")[0] for text in given)}
