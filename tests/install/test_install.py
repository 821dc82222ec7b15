"""Installed outside the checkout, osvhpc has all that the main job needs."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.vm.harness import lines, run

CHECKOUT = Path(__file__).parents[2]
OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, with its changes committed."""
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (CHECKOUT / name).exists():
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    who = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "all"]):
        subprocess.run(["git", *words], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    """A venv's bin folder. It borrows our libraries, but not the way to the checkout."""
    folder, source = tmp_path_factory.mktemp("a venv"), f"git+{repository.as_uri()}"
    if request.param == "wheel":
        wheel = [sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", folder, repository]
        subprocess.run(wheel, check=True)
        (source,) = folder.glob("*.whl")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [folder / "bin/python", "-I", "-m", "pip", "install", "--ignore-installed", *OFFLINE]
    subprocess.run([*install, source], check=True, cwd=folder)
    return folder / "bin"


def test_it_stands_alone(installed, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    code = "import osvhpc.composer.elf as a, osvhpc.packages as b; print(a.__file__, b.__file__)"
    found = run([installed / "python", "-c", code], tmp_path).stdout.decode()
    assert found.count(str(installed.parent)) == 2
    (packages,) = installed.parent.glob("lib/*/site-packages")
    shipped = {path.relative_to(packages / "osvhpc") for path in packages.glob("osvhpc/**/*")}
    wanted = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT / "osvhpc", text=True)
    assert {Path(name) for name in wanted.splitlines()} <= shipped
    assert not {"composer", "packages", "tests"} & {path.name for path in packages.iterdir()}
    for command in ("osvhpc", "vmgr", "vsub"):
        assert run([installed / command, "--help"], tmp_path).status == 0


def test_it_runs_a_job(installed, quick_guest, programs, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    words = ("-np", 2, programs / "ranks", "sum")
    command = [installed / "osvhpc", "mpirun", *quick_guest.flags, *words]
    guest = run(command, tmp_path, quick_guest.environment())
    assert (guest.status, guest.stderr) == (0, b"")
    assert lines(guest.stdout) == lines(run(["mpirun", *words], tmp_path).stdout)
