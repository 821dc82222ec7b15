"""The kinds of guest that tests run on, and fixtures for every test that boots one."""

import os
import subprocess
from pathlib import Path

import pytest

from osvhpc.core import places
from tests.vm.harness import SLOWNESS, Kind

USER_STORE = Path(places.store())
"""Where tests find their kernels. Nothing is written there."""
PROGRAMS = Path(__file__).parent / "vm" / "programs"
IMAGE = Path(
    os.environ.get("OSVHPC_TEST_IMAGE") or Path(__file__).parents[1] / "build/debian.qcow2"
)
KEEP = os.environ.get("OSVHPC_TEST_KEEP")
"""A folder in which the cache and the compiled test programs outlast the run."""
STRICT = os.environ.get("OSVHPC_TEST_STRICT", "0") != "0"
NO_KERNEL = "the store has no OSv kernel: use `osvhpc kernel pull` or `osvhpc kernel import`"

OSV_KINDS = [
    Kind(f"osv-{folder.name}", ("--guest", "osv"), {"OSVHPC_KERNEL": folder.name})
    for folder in sorted(USER_STORE.glob("kernels/[!.]*"))
] or [Kind("osv", ())]
BUILTIN = Kind("linux", ("--guest", "linux"))
CLOUD = Kind(
    "cloud", ("--vm", f"img={IMAGE},distro=debian".replace(",", "\\,", str(IMAGE).count(",")))
)


def usable(kind):
    if not kind.flags:
        (pytest.fail if STRICT else pytest.skip)(NO_KERNEL)
    if kind is CLOUD and not IMAGE.exists():
        pytest.fail(f"{IMAGE} is missing; `make test` builds it")
    return kind


def kinds_fixture(*kinds):
    @pytest.fixture(scope="session", params=kinds, ids=lambda kind: kind.name)
    def fixture(request):
        return usable(request.param)

    return fixture


osv = kinds_fixture(*OSV_KINDS)
quick_guest = kinds_fixture(*OSV_KINDS, BUILTIN)
any_guest = kinds_fixture(*OSV_KINDS, BUILTIN, CLOUD)
cloud = kinds_fixture(CLOUD)


@pytest.fixture(scope="session")
def guest_home(tmp_path_factory):
    """One home for the whole run, so that each runtime is compiled once."""
    home = tmp_path_factory.mktemp("guest-home")
    (home / "store").mkdir()
    for name in ("kernels", "linux"):
        (home / "store" / name).symlink_to(USER_STORE / name)
    if KEEP:
        Path(KEEP, "cache").mkdir(parents=True, exist_ok=True)
        (home / "cache").symlink_to(Path(KEEP, "cache").absolute())
    return home


@pytest.fixture(scope="package", autouse=True)
def guest_environment(guest_home):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
            patch.delenv(name, raising=False)
        variables = {
            "HOME": guest_home,
            "OSVHPC_HOME": guest_home,
            "OSVHPC_ACCEL": os.environ.get("OSVHPC_TEST_ACCEL", "tcg"),
            "OSVHPC_VM": "ram=1G",
            "OSVHPC_BOOT_TIMEOUT": 30 * SLOWNESS,
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
            "OMPI_MCA_rmaps_base_oversubscribe": 1,
        }
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The folder of the compiled test programs."""
    folder = Path(KEEP, "programs").absolute() if KEEP else tmp_path_factory.mktemp("programs")
    folder.mkdir(parents=True, exist_ok=True)
    changed = max(path.stat().st_mtime for path in PROGRAMS.iterdir())
    for source in PROGRAMS.glob("*.[cf]*"):
        if (folder / source.stem).exists() and (folder / source.stem).stat().st_mtime > changed:
            continue
        compiler = {".c": "cc", ".cpp": "c++", ".f90": "fort"}[source.suffix]
        uses_mpi = "mpi" in source.read_text()
        command = [f"mpi{compiler}" if uses_mpi else compiler, source, "-o", folder / source.stem]
        subprocess.run([*command, "-pthread", "-Wl,--as-needed", "-lm"], check=True, cwd=folder)
    return folder
