"""Fixtures for tests on a cluster. A conftest imports them all."""

import contextlib
import shutil

import pytest

from tests.batch import confined
from tests.batch.openpbs import OpenPbs
from tests.batch.slurm import Slurm
from tests.batch.torque import Torque
from tests.guests import OSV_KINDS, programs, usable  # noqa: F401


@pytest.fixture(scope="session")
def clusters(tmp_path_factory, programs):  # noqa: F811
    """Takes a kind of cluster and a number of nodes. Each is started once, when first wanted."""
    running = {}

    def get(kind, count=2):
        if (kind, count) not in running:
            folder = tmp_path_factory.mktemp(kind.name)
            stack.callback((folder / "srv/debian.qcow2").unlink, missing_ok=True)
            cluster = running[kind, count] = stack.enter_context(kind(folder, count))
            shutil.copytree(programs, cluster.local("/srv/programs"))
            cluster.shell("chmod -R a+rX /srv/programs")
        return running[kind, count]

    with contextlib.ExitStack() as stack:
        yield get


@pytest.fixture
def in_osv():
    """For a test of the batch system's side, whose jobs `--guest auto` then runs on OSv."""
    usable(OSV_KINDS[0])


def _lent(cluster):
    yield cluster
    cluster.mend()
    cluster.cancel_all()
    cluster.await_idle()
    cluster.configure()


@pytest.fixture
def slurm(clusters):
    yield from _lent(clusters(Slurm))


@pytest.fixture
def slurm_of_three(clusters):
    yield from _lent(clusters(Slurm, 3))


@pytest.fixture
def torque(clusters):
    yield from _lent(clusters(Torque))


@pytest.fixture
def openpbs(clusters):
    yield from _lent(clusters(OpenPbs))


@pytest.fixture
def confined_slurm(clusters):
    yield from _lent(clusters(confined.kind()))


@pytest.fixture(params=["slurm", "torque", "openpbs"])
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def hooked(cluster):
    """The cluster with our hooks installed."""
    cluster.hooks("install")
    yield cluster
    cluster.cancel_all()
    cluster.await_idle()
    cluster.hooks("uninstall")
