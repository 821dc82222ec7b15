import json
import subprocess
import sys

import pytest

from osvhpc.core import records
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import PARTIAL
from osvhpc.packages.mpm import digests
from osvhpc.packages.store import package_store
from tests.unit.packages.making import manifest_text, member, mpm, put, snapshot

PROVIDES = "provides: {solve: /bin/solve}"
# Imports an archive, and waits on stdin when it has unpacked it.
IMPORTER = """
import sys
from pathlib import Path
from osvhpc.packages.store import importer as intake, package_store as store

commit = store.commit
def paused(*arguments):
    print("unpacked", flush=True)
    sys.stdin.read()
    commit(*arguments)
store.commit = paused
intake.add_archive(Path(sys.argv[1]), "import", print)
"""


def test_four_at_once_and_one_killed_leave_a_sound_store(tmp_path, stored):
    files = [member(f"d/{n}", b"%d" % n) for n in range(50)]
    for name in ("shared", "killed"):
        (tmp_path / name).write_bytes(mpm(*files, name=name))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    victim, *others = (
        subprocess.Popen([sys.executable, "-c", IMPORTER, tmp_path / name], **pipes)
        for name in ("killed", "shared", "shared", "shared")
    )
    for each in (victim, *others):
        assert each.stdout.readline() == b"unpacked\n"
    victim.kill()
    victim.communicate()
    assert package_store.names() == []
    stored("later")  # clears away the victim's work, and nobody else's
    assert len(list(package_store.root().glob(f"{PARTIAL}*"))) == 3
    for each in others:
        each.stdin.close()
    for each in others:
        with each:
            assert each.wait() == 0
    (kept,) = package_store.builds("shared")
    assert digests.digest(kept.archive) == kept.sha256
    assert [(kept.root / f"d/{n}").read_text() for n in range(50)] == list(map(str, range(50)))
    assert package_store.names() == ["later", "shared"]
    assert not list(package_store.root().glob(f"{PARTIAL}*"))


def test_providers_come_newest_first(stored):
    for version in ("1.9", "1.10"):
        stored("solver", version, more=PROVIDES)
    stored("other", "3")
    (stored("broken", more=PROVIDES).folder / package_store.RECORD).write_text("{")
    assert [each.manifest.label for each in package_store.providers("solve")] == [
        "solver 1.10",
        "solver 1.9",
    ]
    assert package_store.providers("absent") == []


def test_providers_imports_nothing_slow(stored):
    stored("solver", more=PROVIDES)
    code = (
        "import sys; from osvhpc.packages.store import package_store as store; "
        "print(len(store.providers('solve')), {'yaml', 'requests', 'tarfile'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"


def test_the_latest_build_of_a_version_is_current(folder):
    first, second = (folder("a", "1", files={"f": text}) for text in "12")
    digests = [put(root).sha256 for root in (first, second, first)]
    assert [each.sha256 for each in package_store.current("a")] == digests[:1]
    assert [each.sha256 for each in package_store.builds("a")] == digests[:2]


def test_a_newer_record_is_refused_and_kept(folder):
    root = folder("a")
    (put(root).folder / package_store.RECORD).write_text(
        json.dumps({"format": package_store.FORMAT + 1})
    )
    before = snapshot()
    for use in (lambda: package_store.current("a"), lambda: put(root)):
        with pytest.raises(records.NewerError, match="has format 2"):
            use()
    assert snapshot() == before


def test_a_damaged_package_can_be_stored_again_or_removed(cli, folder):
    root = folder("a")
    put(root).archive.write_bytes(b"")
    assert "is damaged" in cli("package", "list").output
    assert [put(root)] == package_store.current("a")
    package_store.current("a")[0].archive.unlink()
    cli("package", "remove", "a")
    assert package_store.names() == []


def test_from_init_to_remove(cli, tmp_path):
    root = tmp_path / "my app"
    cli("package", "init", root, "-a", "no", "-v", "1.10", "--require", "rest>=0", "-p", "Debian")
    with pytest.raises(OsvhpcError, match="there already"):
        cli("package", "init", root)
    (root / "data").write_text("12345")
    cli("package", "build", root)
    cli("package", "import", root / "my-app.mpm")
    rows = [
        json.loads(cli("package", "describe", word, "--json").stdout)
        for word in (root, root / "my-app.mpm", "my-app")
    ]
    keys = ("name", "author", "version", "require", "platform", "files", "unpacked_size")
    for row in rows:
        assert [row[key] for key in keys] == ["my-app", "no", "1.10", ["rest >=0"], "Debian", 1, 5]
    assert rows[1]["sha256"] == rows[2]["sha256"] == digests.digest(root / "my-app.mpm")
    with pytest.raises(OsvhpcError, match="my-app <1 is not in the store"):
        cli("package", "remove", "my-app<1")
    cli("package", "remove", "my-app@1.10")
    assert json.loads(cli("package", "list", "--json").stdout) == []


def test_an_authors_text_cannot_drive_the_terminal(cli, folder):
    text = manifest_text("a").replace("title: T", 'title: "\\e]0;x\\a[red]\\nline"')
    put(folder("a", files={"meta/package.yaml": text}))
    for words in (["list"], ["describe", "a"]):
        assert "\\x1b]0;x\\x07[red]\\nline" in cli("package", *words).stdout
