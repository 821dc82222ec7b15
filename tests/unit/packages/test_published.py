"""What Capstan's published packages and Capstanfiles count on."""

import shutil

import pytest

from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm.cmdline import expand
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.resolve import config_sets, recipe_catalog, tree_merge
from tests.unit.packages.making import resolve
from tests.unit.packages.test_recipes import needs_openfoam
from tests.unit.packages.test_runsets import native


def booted(resolution):
    commands = (config_sets.commands(resolution, it) for it in config_sets.default_sets(resolution))
    return [expand(each.argv, each.env) for listed in commands for each in listed]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (native("{a: {bootcmd: /a}}", "sleep"), [["/bin/sleep.so", "-1"]]),
        (
            native("{a: {base: 'osv.bootstrap:sleep', env: {SLEEP_SECONDS: 5}}}", "hello_world,a"),
            [["/bin/echo.so", "Hello", "World"], ["/bin/sleep.so", "5"]],
        ),
        (native("{sleep: {bootcmd: /mine}}"), [["/mine"]]),
    ],
)
def test_every_image_has_the_bootstraps_sets(folder, run, expected):
    assert booted(resolve(folder("top", run=run))) == expected


def test_a_zfs_volume_is_refused_with_the_reason(folder):
    with pytest.raises(UsageError, match=r"run\.yaml:3") as caught:
        booted(resolve(folder("top", run=native("{a: {bootcmd: /a}}", "format_volume1"))))
    assert "no ZFS" in caught.value.hint


def test_of_a_repeated_key_the_last_counts(folder, stored):
    run = "runtime: native\nconfig_set:\n  ui: {bootcmd: /a.so}\n  ui: {bootcmd: /b.so}\n"
    notices = []
    top = folder("top", run=run)
    assert booted(resolve(top, notices.append)) == [["/b.so"]]
    place = top / "meta/run.yaml"
    assert notices == [f"{place}:4: ui is given twice; that at {place}:3 is ignored"]
    stored("lib", run=run, more="title: Again")
    assert booted(resolve(["lib"])) == [["/b.so"]]


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("eu.mikelangelo-project.app.node-4.4.5", "node"),
        ("eu.mikelangelo-project.osv.nfs", "nfs"),
        ("openjdk8-zulu-full", "java"),
        ("python-2.7", "python"),
        ("openfoam.pisofoam-2.4.0", "openfoam.pisofoam"),
        ("apache.spark-2.1.1", "spark"),
        ("node-micro", None),
    ],
)
def test_historic_names(name, recipe):
    assert recipe_catalog.modern_name(name) == recipe


@pytest.mark.long
@needs_openfoam
def test_a_program_of_the_historic_core_package_is_brought_in(folder):
    run = native("{a: {bootcmd: /usr/bin/decomposePar.so -case /case}}")
    tree = tree_merge.merge(resolve(folder("top", "", ["openfoam.core-2.4.0"], run=run)), silent)
    found = tree_merge.locate(tree, "/usr/bin/decomposePar.so").source
    with open(shutil.which("decomposePar"), "rb") as hosts:
        assert found.read_bytes() == hosts.read()


@pytest.fixture
def template(tmp_path):
    root = tmp_path / "template"
    for name in ("build/tool.so", "ROOTFS/etc/a", "ROOTFS/etc/b", "data/x/y", "Makefile"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)

    def read(text):
        (root / "Capstanfile").write_text(text)
        notices = []
        resolution = resolve(root, notices.append)
        tree = tree_merge.merge(resolution, silent)
        files = {path: item.source.read_text() for path, item in tree.items() if item.source}
        return files, booted(resolution), [it.removeprefix(f"{root}/") for it in notices]

    return read


def test_a_capstanfile_gives_files_and_a_command_line(template):
    text = "base: cloudius/osv-base\ncmdline: >\n  /tool.so\n    -s\n"
    text += "files:\n  /tool.so: build/&\n  /etc/b: Makefile\n  srv/: data\n"
    files = {"/tool.so": "build/tool.so", "/etc/a": "ROOTFS/etc/a", "/etc/b": "Makefile"}
    assert template(text) == (files | {"/srv/x/y": "data/x/y"}, [["/tool.so", "-s"]], [])


def test_a_base_image_is_named_until_a_package_stands_for_it(template, stored):
    text = "base: example/perl\ncmdline: /perl\nrootfs: data\nbuild: make\n"
    files, _, (build, base) = template(text)
    assert files == {"/x/y": "data/x/y"}
    assert build.startswith("Capstanfile:4: `make` is not run")
    assert base.startswith("Capstanfile:1: the image example/perl is not used")
    assert base.endswith("a package named perl")
    stored("perl", files={"perl": "it"})
    assert template(text)[::2] == (files | {"/perl": "it"}, [build])


@pytest.mark.parametrize(
    ("text", "line", "cure"),
    [
        ("base: a", 1, "cmdline: ..."),
        ("cmdlin: /a", 1, "did you mean cmdline?"),
        ("cmdline: /a\nbuild: make\nfiles:\n  /a: a.out", 4, "run `make` in"),
        ("cmdline: /a\nfiles:\n  /a:", 3, "/PATH/IN/IMAGE"),
        ("cmdline: /a\nfiles:\n  /bin/: Makefile", 3, "whole path"),
        ("cmdline: /a\nrootfs: Makefile", 2, "under `files`"),
        ("cmdline: /a\nrpm-base: {name: java}", 2, "unpack it in ROOTFS"),
    ],
)
def test_mistakes_point_into_the_capstanfile(template, text, line, cure):
    with pytest.raises(UsageError, match=f"Capstanfile:{line}: ") as caught:
        template(text)
    assert cure in caught.value.hint


def test_a_package_keeps_its_ways_beside_a_capstanfile(folder):
    top = folder("top", run=native("{a: {bootcmd: /a}}"), files={"Capstanfile": "cmdline: /b"})
    notices = []
    assert booted(resolve(top, notices.append)) == [["/a"]]
    assert "Capstanfile is not read" in notices[0]
