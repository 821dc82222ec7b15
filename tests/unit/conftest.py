"""Unit tests boot no guest, and each has a store and caches of its own."""

import pytest
from click.testing import CliRunner

from osvhpc.cli.verbs import osvhpc


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("OSVHPC_HOME", str(folder / "osvhpc"))
    monkeypatch.setenv("OSVHPC_RUN_DIR", str(folder))
    return folder


@pytest.fixture
def cli():
    """Runs a verb in this process. An OsvhpcError comes out as it is."""
    return lambda *words: CliRunner().invoke(osvhpc, list(map(str, words)), catch_exceptions=False)
