"""One installation of osvhpc, which pip takes from the release to the present source and back."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.vm.harness import PATIENCE

RELEASE = "00808ce"
LATER_VERSION = "99.0.0"
CHECKOUT = Path(__file__).parents[2]
_OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation")


def _git(*words):
    return subprocess.run(["git", *words], cwd=CHECKOUT, capture_output=True)


def _released_source(folder):
    if (archive := _git("archive", RELEASE)).returncode:
        pytest.fail(f"commit {RELEASE} is not in this clone; run `git fetch --unshallow`")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)


def _present_source(folder):
    """It gets another version number, as the next release will."""
    listing = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout
    for name in os.fsdecode(listing).split("\0")[:-1]:
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    with (folder / "osvhpc/__init__.py").open("a") as file:
        file.write(f'__version__ = "{LATER_VERSION}"\n')


def _install(write_source, folder, place):
    """A venv that borrows our libraries, but not the way to the checkout."""
    (source := folder / "source").mkdir(parents=True)
    write_source(source)
    if not place.exists():
        venv.create(place, symlinks=True)
        (packages,) = place.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", *_OFFLINE, "-w", folder, source], check=True)
    install = [place / "bin/python", "-I", "-m", "pip", "install", "--upgrade", *_OFFLINE]
    subprocess.run([*install, "--ignore-installed", *folder.glob("*.whl")], check=True, cwd=folder)


class Installation:
    """Both versions are installed at the same path, and only one is there at a time. So all that
    the release wrote down about its own place leads to the present code after `upgrade`."""

    def __init__(self, folder):
        self._folder, self.place = folder, folder / "venv"
        self.bin = self.place / "bin"
        self._current = None
        for name, write_source in (("released", _released_source), ("present", _present_source)):
            _install(write_source, folder / name, self.place)
            self.place.rename(folder / name / "venv")

    def _switch(self, name):
        if self._current:
            self.place.rename(self._folder / self._current / "venv")
        (self._folder / name / "venv").rename(self.place)
        self._current = name

    def use_release(self):
        self._switch("released")

    def upgrade(self):
        self._switch("present")

    def __call__(self, command, *words, **options):
        """Runs one of its commands, and gives the output."""
        return output_of(self.bin / command, *words, **options)


def output_of(*words, status=0, cwd=None, **env):
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=PATIENCE,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout
