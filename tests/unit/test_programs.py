"""Finding programs, with bash's statuses."""

import shutil
import subprocess

import pytest

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.programs import find_program

BASH = shutil.which("bash")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    runnable = ["a/both", "b/both", "b/shadowed", "here", "both"]
    for name in [*runnable, "a/shadowed", "a/data", "b/mixed"]:
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("#!/bin/sh\n")
        path.chmod(0o755 if name in runnable else 0o644)
    for name in ("a/folder", "a/mixed"):
        (tmp_path / name).mkdir()
    for name, target in {"link": "../here", "dangling": "gone", "loop": "loop"}.items():
        (tmp_path / "a" / name).symlink_to(target)
    monkeypatch.setenv("PATH", f"{tmp_path}/a:{tmp_path}/b")
    monkeypatch.chdir(tmp_path)
    return tmp_path.resolve()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("both", "a/both"), ("shadowed", "b/shadowed"), ("link", "here"), ("./both", "both")],
)
def test_found(root, name, expected):
    assert find_program(name) == str(root / expected)


def test_the_working_directory_comes_last(root):
    assert find_program("here", also_here=True) == str(root / "here")
    assert find_program("both", also_here=True) == str(root / "a/both")


def test_an_empty_part_of_path_is_the_working_directory(root, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent:")
    assert find_program("here") == str(root / "here")


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *((name, 127) for name in ["", "none", "./none", "here", "folder", "a/dangling"]),
        *((name, 126) for name in ["data", "a/data", "./a", "a/loop", "here/x"]),
    ],
)
def test_statuses(name, status):
    with pytest.raises(OsvhpcError) as caught:
        find_program(name)
    shell = subprocess.run([BASH, "-c", '"$0"', name], capture_output=True)
    assert caught.value.status == shell.returncode == status
    assert name in caught.value.message
    assert caught.value.hint


def test_a_folder_does_not_hide_a_file_that_is_not_executable():
    with pytest.raises(OsvhpcError, match="b/mixed is not executable"):
        find_program("mixed")
