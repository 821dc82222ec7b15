"""OpenFOAM cases that start other programs: a compiler, a shell, or addr2line for a trace."""

import os
import re
import shutil
import signal

import pytest

from osvhpc.bench import foam
from tests.vm.harness import PATIENCE, empty, run
from tests.vm.witness import Witness

pytestmark = pytest.mark.long
# In OpenFOAM's files, a later entry overrides an earlier one.
COMPILED = {
    "constant/transportProperties": 'nu #calc "0.5 / 64";',
    "0/U": """boundaryField { movingWall { type codedFixedValue; name ramp;
        code #{ operator==(vector(100 * this->db().time().value(), 0, 0)); #}; } }""",
    "system/controlDict": """functions { note { type systemCall; libs (utilityFunctionObjects);
        master true; executeCalls ("echo step >> called"); } }""",
}
WRONG_DIMENSIONS = {"0/p": "dimensions [1 -1 -2 0 0 0 0];"}


def solve(kind, folder, ranks, entries, **options):
    """The cavity, on bare metal and then in a guest."""
    words = ("-np", ranks, "icoFoam", "-parallel") if ranks > 1 else ("icoFoam",)
    verb = "mpirun" if ranks > 1 else "exec"
    for command in (("mpirun", *words) if ranks > 1 else words, kind.command(verb, *words)):
        env = kind.environment(**foam.prepare("icoFoam", empty(folder), ranks, 3), PWD=str(folder))
        for name, entry in entries.items():
            for path in (*folder.glob(name), *folder.glob(f"processor*/{name}")):
                with path.open("a") as file:
                    print(entry, file=file)
        witness = Witness(command, env)
        yield run(command, folder, env, **options)
    assert witness.confirm(0) == ranks  # also if they failed


@pytest.mark.skipif(
    not shutil.which("wmake") or os.getuid() == 0,
    reason="it needs OpenFOAM's wmake on PATH, and OpenFOAM compiles no code for root",
)
@pytest.mark.timeout(20 * PATIENCE)
@pytest.mark.parametrize("ranks", [1, 2])
def test_code_in_a_case_is_compiled_in_the_guest(osv, tmp_path, ranks):
    bare, guest = solve(osv, tmp_path / "case", ranks, COMPILED, timeout=10 * PATIENCE)
    assert (bare.status, guest.status) == (0, 0), bare.stderr + guest.stderr
    assert guest.stdout.count(b"Invoking wmake") == bare.stdout.count(b"Invoking wmake") == 2
    results = [name for name in bare.files if re.search(r"0\.015/(U|p)$|^called$", name)]
    assert len(results) == 2 * ranks + 1
    assert [name for name in results if guest.files.get(name) != bare.files[name]] == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dimension_error_has_its_status_and_stack_trace(osv, tmp_path, ranks):
    bare, guest = solve(osv, tmp_path / "case", ranks, WRONG_DIMENSIONS)
    assert guest.status == bare.status == (1 if ranks > 1 else -signal.SIGABRT)
    # The lines of two ranks mingle, and the first to abort ends the other.
    for part in (b"] == [-grad(p)[", b"Foam::error::printStack(", b"__libc_start_main"):
        assert part in bare.stderr
        assert part in guest.stderr
    assert ranks > 1 or guest.stderr == bare.stderr
