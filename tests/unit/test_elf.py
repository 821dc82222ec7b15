import subprocess
from pathlib import Path

import pytest

from osvhpc.composer.elf import elf_file
from osvhpc.core import cache
from tests.unit import native

SOURCE = "int fork(void); int __attribute__((weak)) maybe(void); int f() { fork(); maybe(); }"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("elf") / "libf.so.1"
    native.library(path, SOURCE, "-lm", "-Wl,--enable-new-dtags,-rpath,/a:/b")
    return path.read_bytes()


@pytest.fixture
def path(tmp_path, original):
    (tmp_path / "copy").write_bytes(original)
    return tmp_path / "copy"


def test_facts(path):
    facts = elf_file.facts(str(path))
    assert (facts.native, facts.position_independent, facts.interpreter) == (True, True, None)
    assert (facts.soname, facts.needed) == ("libf.so.1", ("libm.so.6", "libc.so.6"))
    assert (facts.rpath, facts.runpath) == (None, "/a:/b")
    assert {"fork", "maybe"} <= set(facts.imports)
    assert "f" not in facts.imports


@pytest.mark.parametrize("style", ["gnu", "sysv"])
@pytest.mark.parametrize("visibility", ["default", "hidden"])
def test_symbols_need_no_sections(tmp_path, style, visibility):
    path = tmp_path / "libf.so"
    native.library(path, SOURCE, f"-Wl,--hash-style={style}", f"-fvisibility={visibility}")
    listed = subprocess.check_output(["nm", "-Dj", "--without-symbol-versions", path], text=True)
    path.write_bytes(native.without_sections(path.read_bytes()))
    with elf_file.opened(str(path)) as file:
        symbols = {each.name: each for each in elf_file.dynamic_symbols(file) if each.name}
    assert symbols.keys() == set(listed.split())
    assert (symbols["fork"].weak, symbols["maybe"].weak) == (False, True)
    assert "fork" in elf_file.facts(str(path)).imports


def test_facts_are_read_once(path, monkeypatch):
    first = elf_file.facts(str(path))
    monkeypatch.delattr(elf_file, "opened")
    assert elf_file.facts(str(path)) == first


def test_facts_follow_a_change_that_keeps_size_and_time(path):
    assert elf_file.facts(str(path)).runpath == "/a:/b"
    native.rewrite_unnoticed(path, b"/a:/b", b"/c:/d")
    assert elf_file.facts(str(path)).runpath == "/c:/d"


@pytest.mark.parametrize(
    "damage",
    [lambda _: "", lambda _: "3", lambda text: text[:-9], lambda t: t.replace("needed", "x")],
)
def test_a_damaged_cache_entry_is_read_anew(path, damage):
    first = elf_file.facts(str(path))
    (entry,) = cache.entry("elf", None).parent.iterdir()
    entry.write_text(damage(entry.read_text()))
    assert elf_file.facts(str(path)) == first


def test_facts_need_no_cache(path, monkeypatch):
    monkeypatch.setenv("OSVHPC_HOME", str(path))
    assert elf_file.facts(str(path)).soname == "libf.so.1"


def test_an_object_file_is_refused(tmp_path):
    with pytest.raises(elf_file.BadElfError, match="object file"):
        elf_file.facts(native.build(tmp_path / "f.o", SOURCE, "-c"))


def test_a_file_is_whole_if_all_that_is_loaded_is_there(path, original):
    whole, size = elf_file.facts(str(path)), native.loaded_size(original)
    for kept in (size, len(original) - 1):
        path.write_bytes(original[:kept])
        assert elf_file.facts(str(path)) == whole
    path.write_bytes(original[: size - 1])
    with pytest.raises(elf_file.BadElfError, match="cut off"):
        elf_file.facts(str(path))


def test_a_fault_is_blamed_on_the_file_that_has_it(path):
    with (
        pytest.raises(elf_file.BadElfError) as caught,
        elf_file.opened(str(path)),
        elf_file.opened(__file__),
    ):
        pass
    assert caught.value.message == f"{Path(__file__)} is not an ELF file"
    assert caught.value.status == 126
