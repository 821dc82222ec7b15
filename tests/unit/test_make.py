"""How `make` gets OSv's release, and what `.ci/run` says of OSv."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import osv_record
from tests.unit.releases import kept
from tests.unit.test_kernel_pull import mirror  # noqa: F401

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def make(mirror, monkeypatch):  # noqa: F811
    """Makes the kernel's target, with this Python's osvhpc and a mirror on the loopback address."""
    for name in ("MAKEFLAGS", "PULL_OSV", "OSVHPC_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OSVHPC_RELEASES", mirror.url)

    def run(*words, **env):
        given = ("--assume-old=.venv/installed", f"BIN={Path(sys.executable).parent}", *words)
        command = ["make", "--silent", "-C", CHECKOUT, "osv-kernel", *given]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


def test_the_release_is_pulled_once(make, home):
    assert "stored kernel v0.57.0" in make()
    assert (make(), kept(home)) == ("", ["v0.57.0"])


def test_a_failed_pull_is_reported_and_stops_nothing(make, mirror, home):  # noqa: F811
    mirror.files.clear()
    assert "Going on without OSv" in make()
    assert kept(home) == []


def test_nothing_is_pulled_against_the_callers_wish(make, home):
    for said in (make("PULL_OSV=no"), make(OSVHPC_OFFLINE="1")):
        assert "Going on without OSv" in said
    assert kept(home) == []


@pytest.mark.parametrize(
    ("record", "status", "verdict"),
    [
        ("", 0, "OSv did NOT run"),
        ("v1 passed\nv1 failed\n", 2, "OSv v1 was NOT seen to run"),
        ("v1 tcg\nv1 kvm\nv1 passed\n", 0, "OSv v1 ran, under KVM and emulation"),
    ],
)
def test_ci_pulls_nothing_and_ends_with_a_verdict(tmp_path, record, status, verdict):
    script = '#!/bin/sh\necho "$@"; printf %s "$RECORD" >"$OSVHPC_TEST_RECORD"; exit "$STATUS"\n'
    (tmp_path / "make").write_text(script)
    (tmp_path / "make").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RECORD": record, "STATUS": str(status)}
    done = subprocess.run([CHECKOUT / ".ci/run"], env=env, capture_output=True, text=True)
    asked, said = done.stdout.splitlines()
    assert (asked, done.returncode) == ("test PULL_OSV=no", status)
    assert said.startswith(verdict)


def test_each_kernel_has_its_own_verdict():
    assert osv_record.summary("a tcg\na passed\na passed\nb failed\n").splitlines() == [
        "OSv a ran, under emulation. Of the tests on it, 2 passed and 0 failed.",
        "OSv b was NOT seen to run. Of the tests on it, 0 passed and 1 failed.",
    ]
