"""System calls give the same results on bare metal, on OSv and in the built-in Linux guest.

Each file in c/ is a group of cases, as c/case.h describes, and a new file needs no other change.
All groups are linked into one program, so each guest boots once.
"""

import functools
import re
import resource
import subprocess
from pathlib import Path

import pytest

from tests.vm import harness

SOURCES = sorted((Path(__file__).parent / "c").glob("*.c"))
GROUPS = [source.stem for source in SOURCES if source.stem != "main"]


def usual_stack_limit():
    resource.setrlimit(
        resource.RLIMIT_STACK, (8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1])
    )


@pytest.fixture(scope="session")
def lines_of(tmp_path_factory):
    """Gives the lines that a group prints in a kind of guest or, for None, on bare metal."""
    program = tmp_path_factory.mktemp("syscalls") / "cases"
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-fPIE", "-pie", "-pthread"]
    subprocess.run(["cc", *flags, *SOURCES, "-o", program, "-lrt"], check=True)
    kinds = {}

    @functools.cache
    def run(kind_name, *groups):
        kind, folder = kinds.get(kind_name), tmp_path_factory.mktemp("work")
        command = kind.command("exec", program, *groups) if kind else [program, *groups]
        env = kind and kind.environment()
        done = harness.run(
            command, folder, env, preexec_fn=usual_stack_limit, start_new_session=True
        )
        output = done.stdout.decode()
        finished = dict(re.findall(r"^begin (\w+)\n(.*?)^end \1\n", output, re.M | re.S))
        return finished, f"status {done.status}\n{output[-1000:]}{done.stderr.decode()}"

    def lines(kind, group):
        name = kind and kind.name
        kinds[name] = kind
        finished, ending = run(name, *GROUPS)
        if group not in finished:  # an earlier group may have ended the program
            finished, ending = run(name, group)
        assert group in finished, ending
        return finished[group].splitlines()

    return lines


@pytest.mark.parametrize("group", GROUPS)
def test_the_cases_hold_on_bare_metal(lines_of, group):
    lines = lines_of(None, group)
    assert len(lines) > 1
    assert [line for line in lines if line.startswith("NOT SO")] == []


@pytest.mark.parametrize("group", GROUPS)
def test_a_guest_gives_bare_metals_output(lines_of, quick_guest, group):
    assert lines_of(quick_guest, group) == lines_of(None, group)
