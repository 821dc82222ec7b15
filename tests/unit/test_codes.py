"""The suite must be able to say no."""

import json

import pytest
from click.testing import CliRunner

from osvhpc.bench.codes import others, suite
from osvhpc.bench.codes.case import Case, Command, Output, WrongError, difference
from osvhpc.cli.bench_codes import command
from osvhpc.core.errors import UsageError


@pytest.mark.parametrize(
    ("guest", "tolerance", "found"),
    [
        ({"a": "1", "b": 2.0}, 0, None),
        ({"a": "1", "b": 2.0001}, 1e-3, None),
        ({"a": "1", "b": 2.0001}, 0, "b"),
        ({"a": "1", "b": float("nan")}, 1e-3, "b"),
        ({"a": "1.0", "b": 2.0}, 1, "a"),
        ({"a": "1"}, 0, "b"),
        ({"a": "1", "b": 2.0, "c": ""}, 0, "c"),
    ],
)
def test_difference(guest, tolerance, found):
    words = difference({"a": "1", "b": 2.0}, guest, tolerance)
    assert (words and words.partition(":")[0]) == found


@pytest.mark.parametrize("text", [None, "", "Success=0\n", "... FAILED\nSuccess=1\n"])
def test_hpcc_must_pass_its_own_verification(tmp_path, text):
    if text is not None:
        (tmp_path / "hpccoutf.txt").write_text(text)
    with pytest.raises(WrongError):
        others.read_hpcc(Output(tmp_path, "", ""))


def test_names_choose_cases():
    assert [case.name for case in suite.choose(["cxx", "hpcc"], [])] == ["hpcc", "cxx"]
    with pytest.raises(UsageError, match="no lamps") as error:
        suite.choose(["lamps"], [])
    assert "lammps" in error.value.hint


def test_a_folder_without_mpi_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has no bin/mpirun"):
        suite.choose([], [tmp_path])


def test_what_is_not_installed_is_listed(tmp_path):
    result = CliRunner().invoke(command, ["--json", "hpcc", "mpich"], env={"PATH": str(tmp_path)})
    rows = [(row["program"], row["verdict"]) for row in json.loads(result.output)]
    assert (result.exit_code, rows) == (0, [("hpcc", suite.ABSENT), ("mpich", suite.ABSENT)])


@pytest.mark.parametrize(
    ("script", "detail"),
    [("echo why >&2; exit 3", "status 3: why"), ("true", "it gave no results")],
)
def test_a_failure_on_bare_metal_is_no_pass(tmp_path, script, detail):
    mpirun = tmp_path / "mpirun"
    mpirun.write_text(f"#!/bin/sh\n{script}\n")
    mpirun.chmod(0o755)
    row = suite.run(Case("a", lambda _: Command(("a",)), others.read_lammps, str(mpirun)), 200)
    assert (row.verdict, row.detail) == (suite.FAILED, f"on bare metal: {detail}")
