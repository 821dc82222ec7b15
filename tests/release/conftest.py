"""Each test starts with the release installed, stores things with it, upgrades, and uses them."""

import os

import pytest

from tests.guests import (  # noqa: F401
    OSV_KINDS,
    cloud,
    guest_environment,
    guest_home,
    programs,
    usable,
)
from tests.release.installation import Installation


@pytest.fixture(scope="package")
def _both_versions(tmp_path_factory, guest_environment):  # noqa: F811
    return Installation(tmp_path_factory.mktemp("installation"))


@pytest.fixture
def installed(_both_versions, guest_home, tmp_path, monkeypatch):  # noqa: F811
    """With a new home. Only the cache is shared, so that each runtime is compiled once."""
    (home := tmp_path / "home").mkdir()
    (guest_home / "cache").mkdir(exist_ok=True)
    (home / "cache").symlink_to(guest_home / "cache")
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    for name in ("HOME", "OSVHPC_HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(tmp_path / "site.yaml"))
    for name in ("PYTHONPATH", "CAPSTAN_ROOT"):
        monkeypatch.delenv(name, raising=False)
    _both_versions.use_release()
    return _both_versions


@pytest.fixture
def with_osv(installed, guest_home, tmp_path, monkeypatch):  # noqa: F811
    """Gives the home the user's OSv kernels, and picks one."""
    kind = usable(OSV_KINDS[0])
    (tmp_path / "home/store").mkdir(exist_ok=True)
    os.symlink(guest_home / "store/kernels", tmp_path / "home/store/kernels")
    for name, value in {"OSVHPC_GUEST": "osv", "OSVHPC_VM": "ram=256M", **kind.env}.items():
        monkeypatch.setenv(name, value)
