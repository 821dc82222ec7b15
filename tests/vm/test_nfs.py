"""OSv guests on a real NFS server."""

import os
import shutil

import pytest

from tests.guests import OSV_KINDS
from tests.vm import composing, nfs_server
from tests.vm.composing import compose, osvhpc
from tests.vm.harness import empty, run, snapshot
from tests.vm.test_mpi import pitz_daily  # noqa: F401

SOLVES = int(os.environ.get("OSVHPC_TEST_SOAK", "1"))
CASES = ("names", "seek", "large", "mmap")
RUN_YAML = """\
runtime: native
config_set:
  mount: {base: "osv.nfs:mount-nfs", env: {NFS_ENDPOINT: "127.0.0.1EXPORT", NFS_MOUNT: /data}}
  solve: {base: "openfoam.simplefoam:simpleFoam", env: {FOAM_CASE_DIR: /data/case}}
config_set_default: mount,solve
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with nfs_server.serving(tmp_path_factory.mktemp("nfs")) as running:
        yield running


@pytest.fixture
def place(server, tmp_path):
    """A new folder of the export, as the server caches those that it has seen."""
    return empty(server.export / tmp_path.name)


@pytest.fixture(scope="module")
def image(osv, programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nfs-image")
    tool = composing.native("tool", folder / "tool.so")
    line = "/tools/mount-nfs.so $URL /mnt; --cwd=/mnt " + "".join(f"files {c} .;" for c in CASES)
    sets = f"runtime: native\nconfig_set:\n  files:\n    bootcmd: {line}\n"
    files = {"tool.so": tool, "bin/files": programs / "files", "meta/run.yaml": sets}
    app = composing.folder(folder / "app", "nfs", "cloud-init", files=files)
    return compose(osv, app, folder / "app.img")


def test_files_are_as_on_bare_metal(osv, image, server, place, programs, tmp_path):
    bare = b"".join(run([programs / "files", name, "."], tmp_path).stdout for name in CASES)
    done = osvhpc(osv, "run", "--env", f"URL=nfs://127.0.0.1{place}", image, before=server.enter)
    assert (done.returncode, done.stdout) == (0, bare), done.stderr
    assert snapshot(place) == snapshot(tmp_path)


def test_site_and_cloud_init_mounts_are_the_users(osv, image, server, place, tmp_path):
    uid, gid = nfs_server.OWNER
    for name in ("site", "own", "fixed"):
        os.chown(empty(place / name), uid, gid)
    (site := tmp_path / "site.yaml").write_text(
        f"cloud:\n  nfs: ['localhost:{place}/site /site']\n"
    )
    (metadata := tmp_path / "user-data").write_text(
        f"mounts:\n- ['127.0.0.1:{place}/own', /a/b, nfs, 'uid=1,vers=4.1']\n"
        f"- ['127.0.0.1:{place}/fixed', /fixed, nfs, ro]\n"
    )
    # To itself the process is that user; to the host's own files it is still root.
    user = ["unshare", f"--map-user={uid}", f"--map-group={gid}"]
    done = osvhpc(
        *(
            osv,
            "run",
            "--env",
            f"URL=nfs://127.0.0.1{place}",
            "--vm",
            f"metadata={metadata}",
            image,
        ),
        *("/tool.so", "note", "/site/f", "note", "/a/b/f", "note", "/fixed/f"),
        before=[*server.enter, *user],
        OSVHPC_SITE_CONFIG=str(site),
        OSVHPC_RUN_DIR=str(tmp_path),
    )
    assert (done.returncode, done.stderr) == (1, b"/fixed/f: Read-only file system\n")
    owners = {(p.stat().st_uid, p.stat().st_gid, p.read_text()) for p in place.glob("*/f")}
    assert (len(list(place.glob("*/f"))), owners) == (2, {(uid, gid, "unset")})


@pytest.mark.parametrize("why", ["forbidden", "unreachable"])
def test_a_bad_export_stops_the_job_before_its_ranks(osv, image, server, tmp_path, why):
    source = f"127.0.0.1:{server.forbidden}" if why == "forbidden" else "192.0.2.9:/export"
    (site := tmp_path / "site.yaml").write_text(f"cloud:\n  nfs: ['{source} /site']\n")
    work = empty(tmp_path / "work")
    words = ("mpirun", "--vm", f"img={image}", "-np", 2, "files", "seek")
    done = osvhpc(osv, *words, before=server.enter, cwd=work, OSVHPC_SITE_CONFIG=str(site))
    assert (done.returncode, done.stdout, snapshot(work)) == (125, b"", {})
    assert f"nfs://{source.replace(':', '')} is {why}".encode() in done.stderr


def test_openfoam_solves_a_case_on_the_export(osv, server, place, pitz_daily, tmp_path):  # noqa: F811
    if SOLVES == 1 and osv is not OSV_KINDS[-1]:
        pytest.skip("one kernel solves, unless OSVHPC_TEST_SOAK gives a number of runs")
    files = {"meta/run.yaml": RUN_YAML.replace("EXPORT", str(place))}
    app = composing.folder(tmp_path / "app", "openfoam.simplefoam-2.4.0", "osv.nfs", files=files)
    image = compose(osv, app, tmp_path / "foam.img")
    words = ("-np", 2, "simpleFoam", "-parallel")
    env = {**os.environ, "WM_PROJECT_DIR": "/usr/share/openfoam"}
    bare = run(["mpirun", *words], shutil.copytree(pitz_daily, tmp_path / "bare"), env)
    assert "processor1/3/p" in bare.files
    for number in range(SOLVES):
        case = shutil.copytree(pitz_daily, place / f"case{number}")
        done = osvhpc(
            *(osv, "mpirun", "--vm", f"img={image}", *words, "-case", f"/data/case{number}"),
            before=server.enter,
        )
        assert done.returncode == 0, done.stderr
        assert snapshot(case) == bare.files
