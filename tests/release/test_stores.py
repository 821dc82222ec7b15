"""Kernels, packages, lock files, repositories and settings that the release stored."""

import json
import shutil
from pathlib import Path

from tests.release.installation import LATER_VERSION
from tests.unit import releases
from tests.unit.test_linux_kernels import package, tree
from tests.vm.harness import snapshot

MANIFEST = """\
name: {name}
title: "Größe: a title"
author: An Author
version: "1.10"
require: [{require}]
created: 2024-02-29T12:00:00Z
platform: Debian
binary: {{/a: b}}
provides: {{{name}-run: /data}}
features: [rest]
environment: {{A: "b c"}}
library_path: [/lib]
"""
RUN = "runtime: native\nconfig_set:\n  one: {bootcmd: /data, env: {B: c}}\n"


def holds(present, released):
    """Later versions may add keys to their JSON, but keep each old one and its value."""
    if isinstance(released, dict):
        return all(key in present and holds(present[key], value) for key, value in released.items())
    if isinstance(released, list):
        return len(present) == len(released) and all(map(holds, present, released))
    return present == released


def assert_same_answers(installed, *commands):
    before = [json.loads(installed("osvhpc", *words, "--json")) for words in commands]
    installed.upgrade()
    for words, released in zip(commands, before, strict=True):
        present = json.loads(installed("osvhpc", *words, "--json"))
        assert released, words
        assert holds(present, released), (words, present, released)
    return before


def test_the_upgrade_changes_the_version(installed):
    assert installed("osvhpc", "--version") == "osvhpc 0.1.0\n"
    installed.upgrade()
    assert installed("osvhpc", "--version") == f"osvhpc {LATER_VERSION}\n"
    assert installed("python", "-m", "osvhpc", "--version") == f"osvhpc {LATER_VERSION}\n"


def test_kernels(installed, tmp_path):
    for name, content in releases.assets().items():
        Path(name).write_bytes(content)
    deb = package(tree(tmp_path / "linux"))

    def store():
        installed("osvhpc", "kernel", "import", ".", "--name", "mine")
        installed("osvhpc", "linux", "import", deb)
        return snapshot(tmp_path / "home/store")

    released = store()
    osv, linux = assert_same_answers(installed, ["kernel", "list"], ["linux", "list"])
    assert [kernel["name"] for kernel in osv] == ["mine"]
    assert [kernel["problem"] for kernel in linux if kernel["origin"] == "store"] == [None]
    assert store() == released, "format 1 is written as it was"


def make_packages():
    for name, require in (("base", ""), ("app", "base >=1")):
        Path(name, "meta").mkdir(parents=True)
        Path(name, "meta/package.yaml").write_text(MANIFEST.format(name=name, require=require))
        Path(name, "meta/run.yaml").write_text(RUN)
        Path(name, "data").write_text(name)


def test_packages_locks_and_repositories(installed, tmp_path):
    def run(*words, **options):
        return installed("osvhpc", "package", *words, **options)

    make_packages()
    run("import", "./base")
    run("lock", "app")
    run("build", "app", "-o", "app.mpm")
    run("import", "app.mpm")
    run("publish", "app.mpm", "--with-requirements", "--to", "repository")
    written = {path: path.read_bytes() for path in map(Path, ("app/meta/package.lock",))}
    written[Path("repository/index.json")] = Path("repository/index.json").read_bytes()
    (record,) = tmp_path.glob("home/store/packages/base/*/package.json")
    stored = json.loads(record.read_bytes())
    listing, *_ = assert_same_answers(
        installed,
        ["package", "list"],
        ["package", "describe", "base"],
        ["package", "describe", "app.mpm"],
        ["package", "search", "--from", "repository"],
    )
    assert [row["name"] for row in listing] == ["app", "base"]

    run("lock", "app")
    run("publish", "app.mpm", "--to", "repository")
    run("import", "./base")
    assert {path: path.read_bytes() for path in written} == written
    assert json.loads(record.read_bytes()) | {"added": 0} == stored | {"added": 0}

    # The lock file still picks its build, although the repository has a newer one.
    shutil.copytree("base", "newer")
    manifest = Path("newer/meta/package.yaml")
    manifest.write_text(manifest.read_text().replace("1.10", "2"))
    run("publish", "./newer", "--to", "repository")
    run("remove", "base", "app")
    run("pull", "./app", "--from", "repository")
    (pulled,) = json.loads(run("list", "--json"))
    assert (pulled["version"], pulled["sha256"]) == ("1.10", stored["sha256"])


def test_the_pool_of_images(installed, tmp_path):
    (tmp_path / "site.yaml").write_text(f"cloud: {{image_pool: {tmp_path / 'pool'}}}")
    Path("site.img").write_bytes(b"\x90" * 446 + bytes(64) + b"\x55\xaa" + bytes(1 << 20))
    installed("vmgr", "add", "site.img", "Größe, and more")
    shown = installed("vmgr", "show", "images")
    installed.upgrade()
    assert "Größe, and more" in shown
    assert installed("vmgr", "show", "images") == shown
