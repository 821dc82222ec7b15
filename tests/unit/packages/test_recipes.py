"""These build from the host's own Open MPI, OpenFOAM and libnfs."""

import itertools
import os
import shutil
import subprocess

import pytest

from osvhpc.composer.elf import closure, elf_file
from osvhpc.composer.recipes import recipe_build, recipe_host
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.resolve import config_sets, recipe_catalog, tree_merge
from osvhpc.packages.store import package_store
from tests.unit.packages.making import labels, resolve

needs_openfoam = pytest.mark.skipif(not shutil.which("simpleFoam"), reason="needs OpenFOAM")


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def solver(shared_home, monkeypatch):
    monkeypatch.setenv("OSVHPC_HOME", str(shared_home))
    return resolve(["openfoam.simplefoam"])


@needs_openfoam
def test_a_solver_has_all_that_it_loads_at_the_hosts_paths(solver):
    names = [each.name for each in solver.packages]
    assert names == ["glibc", "openmpi", "openfoam.core", "openfoam.simplefoam"]
    files = tree_merge.merge(solver, silent)
    program = os.path.realpath(shutil.which("simpleFoam"))
    members = closure.resolve(program, os.environ, "/").members
    assert any(each.late for each in members)
    for member in members:
        assert tree_merge.locate(files, member.path) is files[member.real_path]

    def library(name):
        found = (tree_merge.locate(files, f"{folder}/{name}") for folder in solver.library_path)
        return next(filter(None, found), None)

    sources = [item.source for item in files.values() if item.source and ".so" in item.source.name]
    needed = {name for source in sources for name in elf_file.facts(str(source)).needed}
    assert [name for name in {*needed, "libfieldFunctionObjects.so"} if not library(name)] == []
    assert tree_merge.locate(files, f"{solver.environment['WM_PROJECT_DIR']}/etc/controlDict")
    assert {"help-mpi-runtime.txt", "openmpi-mca-params.conf"} <= set(map(os.path.basename, files))


@needs_openfoam
def test_no_file_is_in_two_packages(solver):
    held = [
        {p for p, item in each.walk(silent) if item.kind != "folder"} for each in solver.packages
    ]
    assert [one & other for one, other in itertools.combinations(held, 2)] == [set()] * 6


@needs_openfoam
def test_versions_are_the_hosts(solver):
    found = {each.name: each.version for each in solver.packages}
    assert os.confstr("CS_GNU_LIBC_VERSION") == f"glibc {found['glibc']}"
    assert f"v{found['openmpi']}\n" in subprocess.check_output(["ompi_info", "-V"], text=True)


@needs_openfoam
def test_a_solver_runs_straight_from_the_store(solver):
    (provider,) = package_store.providers("simpleFoam")
    files = tree_merge.merge(solver, silent)
    program = files[provider.manifest.provides["simpleFoam"]].source
    loader = tree_merge.locate(files, elf_file.facts(str(program)).interpreter).source
    folders = (f"{p.root}{name}" for p in solver.packages for name in p.manifest.library_path)
    command = [loader, "--inhibit-cache", "--library-path", ":".join(folders)]
    listed = subprocess.check_output([*command, "--list", program], text=True).splitlines()
    assert [
        line for line in listed if str(package_store.root()) not in line and "vdso" not in line
    ] == []
    core = files[solver.environment["WM_PROJECT_DIR"] + "/etc/controlDict"].source.parent.parent
    env = {"WM_PROJECT_DIR": str(core)}
    usage = subprocess.check_output([*command, program, "-help"], text=True, env=env)
    assert "Usage: simpleFoam" in usage
    assert provider.version in usage


@needs_openfoam
def test_a_historic_package_works_unchanged(solver, folder):
    old = "openfoam.simplefoam-2.4.0"
    run = (
        f"runtime: native\nconfig_set: {{a: {{base: '{old}:simpleFoam', env: {{FOAM_ARGS: -x}}}}}}"
    )
    resolution = resolve(folder("case", require=[old, "ompi-1.10"], run=run))
    (command,) = config_sets.commands(resolution, "a")
    program, *arguments = config_sets.expand(command.argv, command.env)
    assert arguments == ["-case", "/case", "-x"]
    files = tree_merge.merge(resolution, silent)
    assert tree_merge.locate(files, "/usr/bin/simpleFoam.so") is files[program]
    assert tree_merge.locate(files, "/openfoam/etc/controlDict")
    assert config_sets.default_sets(solver) == ["simpleFoam"]


@needs_openfoam
def test_another_solver_builds_only_itself_and_merges(solver):
    notices = []
    built = recipe_build.build("openfoam.icofoam", notices.append)
    assert notices == [f"building openfoam.icofoam {built[-1].version} from this host's files"]
    files = tree_merge.merge(resolve(["openfoam.icofoam", "openfoam.simplefoam"]), silent)
    assert files[built[-1].manifest.provides["icoFoam"]].executable


@needs_openfoam
def test_stored_packages_serve_a_host_without_the_software(solver, monkeypatch):
    monkeypatch.setenv("PATH", "/absent")
    monkeypatch.delenv("FOAM_APPBIN", raising=False)
    assert resolve(["openfoam.simplefoam"]) == solver
    with pytest.raises(OsvhpcError, match="this host has no program pisofoam") as raised:
        resolve(["openfoam.pisofoam"])
    assert "install OpenFOAM" in raised.value.hint


@pytest.mark.skipif(not recipe_host.find_library("libnfs.so.*", []), reason="needs libnfs")
def test_a_locked_recipe_builds_to_the_same_digest_again(cli, folder):
    top = folder("top", require=["osv.nfs"])
    cli("package", "lock", top)
    before = resolve(top)
    cli("package", "remove", "nfs", "glibc")
    assert resolve(top) == before
    assert before.features == {"nfs"}
    assert any("/libnfs.so." in path for path in tree_merge.merge(before, silent))


def test_features_of_the_runtime_hold_no_files(cli):
    cli("package", "build", "osv.cloud-init")
    assert package_store.names() == ["cloud-init"]
    assert tree_merge.merge(resolve(["cloud-init", "rest"]), silent) == {}
    assert len(labels(["rest", "osv.httpserver-api"])) == 1


@pytest.mark.parametrize(
    ("name", "words"), [("openmip", "did you mean openmpi"), ("openfoam.ls", "no program ls")]
)
def test_what_no_recipe_makes_is_refused(cli, name, words):
    with pytest.raises(OsvhpcError) as raised:
        cli("package", "build", name)
    assert words in raised.value.render()


def test_recipes_require_only_recipes():
    required = {text.split()[0] for each in recipe_catalog.recipes() for text in each.require}
    assert required <= set(recipe_catalog.names())


def test_every_link_on_the_way_is_kept(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/a.so.1").write_text("")
    links = {"lib": "real", "real/a.so": f"{tmp_path}/choice", "choice": "lib/../lib/a.so.1"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    files = recipe_host.HostFiles("p")
    files.add(f"{tmp_path}/lib/a.so")
    assert {name: files.tree[f"{tmp_path}/{name}"].target for name in links} == links
    assert tree_merge.locate(files.tree, f"{tmp_path}/lib/a.so").source == tmp_path / "real/a.so.1"
