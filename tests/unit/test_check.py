import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osvhpc.composer.check import rules
from osvhpc.composer.check.compatibility import check
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.core.programs import find_program
from tests.unit import native

HERE = "-Wl,-rpath,$ORIGIN"
TOOLS = "long ptrace(); int compute(void) { return 1; } int spy(void) { return ptrace(0) + 1; }"
MPI = "#include <mpi.h>\nint main(int c, char **v) { MPI_Init(&c, &v); MPI_Finalize(); }"


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(autouse=True)
def _read_system_libraries_once(home, shared_home, monkeypatch):
    monkeypatch.setenv("OSVHPC_HOME", str(shared_home))


def calling(path, name, *flags):
    source = f"int {name}(); int main(void) {{ return {name}(); }}"
    return native.program(path, source, "-fno-builtin", HERE, *flags)


def problems(program, **env):
    """Each without its reason."""
    return [str(each).partition(":")[0] for each in check(program, env, "/").problems]


def kinds(program):
    return [each.kind for each in check(program, {}, "/").problems]


@pytest.mark.parametrize("name", ["simpleFoam", "NPopenmpi"])
def test_debians_programs_pass(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    assert problems(find_program(name)) == []


def test_an_mpi_program_passes(tmp_path):
    assert problems(native.program(tmp_path / "app", MPI, compiler="mpicc")) == []


@pytest.mark.parametrize("name", ["fork", "system", "popen", "posix_spawn", "execvp"])
def test_a_program_may_start_processes(tmp_path, name):
    assert problems(calling(tmp_path / "app", name)) == []


def test_an_unserved_call_fails_by_name_even_with_no_sections(tmp_path):
    path = Path(calling(tmp_path / "app", "ptrace"))
    assert problems(str(path)) == ["app calls ptrace"]
    path.write_bytes(native.without_sections(path.read_bytes()))
    assert problems(str(path)) == ["app calls ptrace"]


@pytest.mark.parametrize("name", ["libmpitools.so", "libevents.so", "libfabrication.so"])
def test_the_imports_of_a_users_library_count(tmp_path, name):
    tools = native.library(tmp_path / name, TOOLS)
    assert problems(calling(tmp_path / "a", "spy", tools)) == [f"{name} calls ptrace"]
    assert problems(calling(tmp_path / "b", "getpid"), LD_PRELOAD=tools) == [f"{name} calls ptrace"]


def test_a_librarys_own_function_may_share_a_calls_name(tmp_path):
    genes = native.library(tmp_path / "libgenes.so", "int unshare(void) { return 0; }")
    assert problems(calling(tmp_path / "a", "unshare", genes)) == []
    assert problems(calling(tmp_path / "b", "unshare")) == ["b calls unshare"]


@pytest.mark.parametrize("flag", ["-no-pie", "-static", "-static-pie"])
def test_it_may_be_linked_in_any_way(tmp_path, flag):
    assert kinds(native.build(tmp_path / "app", "int main() {}", flag)) == []


def test_another_architecture(tmp_path):
    path = Path(native.program(tmp_path / "app"))
    path.write_bytes(native.foreign(path.read_bytes()))
    assert kinds(str(path)) == ["architecture"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#!/bin/sh\ntrue\n", []),
        ("#! \t/usr/bin/env\tperl -w", []),
        ("#!{folder}/spy\n", ["call"]),
        ("#!{folder}/job\n", ["script"]),
        ("#!/bin/sh\r\ntrue\r\n", ["script"]),
        ("#!{folder}\n", ["unreadable"]),
        ("#!\n", ["script"]),
        ("true\n", ["script"]),
        ("", ["script"]),
    ],
)
def test_a_script_is_judged_by_its_interpreter(tmp_path, text, expected):
    if "spy" in text:
        calling(tmp_path / "spy", "ptrace")
    (tmp_path / "job").write_text(text.format(folder=tmp_path))
    assert kinds(str(tmp_path / "job")) == expected


@pytest.mark.parametrize("name", [sys.executable, "perl", "bash"], ids=os.path.basename)
def test_interpreters_pass(name):
    assert kinds(find_program(name)) == []


def test_interpreters_are_known_by_their_whole_name():
    interpreters = ["libpython3.11.so.1.0", "libtcl8.6.so", "libruby-3.1.so", "libR.so", "lua5.4"]
    others = ["libperlin.so", "libtclap.so", "libRandom.so", "perlin", "dashboard"]
    assert [n for n in interpreters + others if rules.INTERPRETERS.match(n)] == interpreters


def test_sanitizers(tmp_path):
    proxy = native.library(tmp_path / "libasan.so.8")
    assert kinds(calling(tmp_path / "app", "getpid", proxy)) == ["sanitizer"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    calling(folder / "app", "spy", native.library(folder / "libtools.so", TOOLS, "-O2", "-s"))
    return {name: (folder / name).read_bytes() for name in ("app", "libtools.so")}


# The headers and tables are at a file's two ends.
places = st.integers(0, 0x600) | st.integers(-0x1300, -1) | st.integers(0x2000, 0x2100)
junk = st.sampled_from([b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f"]) | st.binary(max_size=4)


@settings(max_examples=150)
@given(
    victim=st.sampled_from(["app", "libtools.so"]),
    changes=st.lists(st.tuples(places, junk), max_size=6),
    kept=st.none() | places,
)
def test_damaged_files_give_a_report_or_an_error(
    tmp_path, monkeypatch, pair, victim, changes, kept
):
    monkeypatch.setattr(Identity, "settle", lambda _: None)
    data = bytearray(pair[victim])
    for at, new in changes:
        data[at % len(data) : at % len(data) + len(new)] = new
    folder = tmp_path / os.urandom(8).hex()
    folder.mkdir()
    for name, content in (pair | {victim: data[:kept]}).items():
        (folder / name).write_bytes(content)
    try:
        outcome = check(str(folder / "app"), {}, str(folder)).program
    except OsvhpcError as error:
        outcome = error.hint and error.message
    assert str(folder) in outcome


def test_the_verb_on_a_program_that_runs(cli, tmp_path, monkeypatch):
    app = native.program(tmp_path / os.fsdecode(b"caf\xe9 app"))
    monkeypatch.chdir(tmp_path)
    result = cli("check", os.path.basename(app))
    assert (result.exit_code, result.stdout_bytes) == (0, os.fsencode(f"{app} runs on OSv.\n"))
    report = json.loads(cli("check", app, "--json").stdout)
    assert (report["program"], report["ok"], report["problems"]) == (app, True, [])
    assert any("/libc.so" in path for path in report["libraries"])


def test_the_verb_on_a_program_that_needs_linux(cli, tmp_path):
    app = calling(tmp_path / "app", "ptrace")
    text, data = cli("check", app), cli("check", "--json", app)
    assert (text.exit_code, data.exit_code) == (1, 1)
    assert "app calls ptrace" in text.stdout
    assert "--guest linux" in text.stdout
    report = json.loads(data.stdout)
    assert report["ok"] is False
    assert [(each["kind"], each["file"]) for each in report["problems"]] == [("call", app)]


def test_linux_is_no_cure_for_a_missing_library(cli, tmp_path, monkeypatch):
    app = calling(tmp_path / "app", "getpid", native.library(tmp_path / "lib/libx.so"))
    result = cli("check", app)
    assert result.exit_code == 1
    assert "app needs libx.so" in result.stdout
    assert "--guest linux" not in result.stdout
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "lib"))
    assert cli("check", app).exit_code == 0


@pytest.mark.parametrize(("words", "status"), [(["./none"], 127), (["./cut"], 126), ([], 2)])
def test_the_verbs_failures(tmp_path, pair, words, status):
    (tmp_path / "cut").write_bytes(pair["app"][:100])
    (tmp_path / "cut").chmod(0o755)
    command = [sys.executable, "-m", "osvhpc", "check", *words]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["libopen-pal.so.80", "libmpi_gnu_91.so.12", "libpython3.so"])
def test_a_well_known_library_passes_wherever_it_is_installed(tmp_path, name):
    app = calling(tmp_path / "app", "spy", native.library(tmp_path / name, TOOLS))
    report = check(app, {}, "/")
    assert report.problems == ()
    assert f"{name} imports ptrace" in map(str, report.notes)
