"""The closure, against what the host's own loader maps."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from osvhpc.composer.elf import closure, ldcache
from osvhpc.composer.elf.elf_file import BadElfError
from tests.unit import native

REPORTER = r"""
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
static int show(struct dl_phdr_info *info, size_t size, void *unused)
{
    return printf("%s%c", info->dlpi_name, 0) < 0;
}
int main(void) { return dl_iterate_phdr(show, NULL); }
"""
RPATH = "-Wl,--disable-new-dtags,-rpath,"
RUNPATH = "-Wl,--enable-new-dtags,-rpath,"


@pytest.fixture(scope="module")
def leaf(tmp_path_factory):
    return native.library(tmp_path_factory.mktemp("leaf") / "libleaf.so")


@pytest.fixture(scope="module")
def plain(tmp_path_factory, leaf):
    """Needs libleaf.so, and does not say where it is."""
    return native.program(tmp_path_factory.mktemp("plain") / "app", REPORTER, leaf)


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve()


def place(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return str(shutil.copy(source, folder))


def run(program, env, cwd="/"):
    return subprocess.run([program], env=env, cwd=cwd, capture_output=True)


def libraries(program, cwd="/", **env):
    """The closure's libraries, once the loader is seen to agree."""
    result = run(program, env, cwd)
    assert result.returncode == 0, result.stderr
    names = [os.fsdecode(name) for name in result.stdout.split(b"\0")]
    loaded = {os.path.realpath(Path(cwd, n)) for n in names if n and "linux-vdso" not in n}
    found = closure.resolve(program, env, str(cwd))
    assert found.missing == ()
    assert sorted(member.real_path for member in found.members[1:]) == sorted(loaded)
    return loaded


def missing(program, **env):
    result = run(program, env)
    found = closure.resolve(program, env, "/")
    assert result.returncode == 127
    assert found.missing[0][0].encode() in result.stderr
    return [(name, parent.name) for name, parent in found.missing]


def test_system_libraries(root):
    found = libraries(native.program(root / "app", REPORTER, "-lm", "-lstdc++"))
    assert any("libgcc_s" in path for path in found)


@pytest.mark.parametrize(("tag", "winner"), [(RPATH, "own"), (RUNPATH, "variable")])
def test_library_path_ranks_between_rpath_and_runpath(root, leaf, tag, winner):
    copies = {name: place(leaf, root / name) for name in ("own", "variable")}
    app = native.program(root / "app", REPORTER, leaf, f"{tag}{root}/own")
    assert copies["own"] in libraries(app)
    assert copies[winner] in libraries(app, LD_LIBRARY_PATH=f"{root}/variable")


def test_rpath_is_inherited_and_runpath_is_not(root, leaf):
    copy = place(leaf, root / "lib")
    middle = native.library(root / "lib/libmiddle.so", "", leaf)
    assert copy in libraries(native.program(root / "a", REPORTER, middle, RPATH + "$ORIGIN/lib"))
    app = native.program(root / "b", REPORTER, middle, RUNPATH + "$ORIGIN/lib")
    assert missing(app) == [("libleaf.so", "libmiddle.so")]


def test_a_librarys_runpath_hides_inherited_rpaths(root, leaf):
    place(leaf, root / "lib")
    middle = native.library(root / "lib/libmiddle.so", "", leaf, RUNPATH + "/nonexistent")
    app = native.program(root / "app", REPORTER, middle, RPATH + "$ORIGIN/lib")
    assert missing(app) == [("libleaf.so", "libmiddle.so")]


def test_a_name_is_loaded_once_in_breadth_first_order(root, leaf):
    near, _ = place(leaf, root / "near"), place(leaf, root / "far")
    middle = native.library(root / "near/libmiddle.so", "", leaf, f"{RPATH}{root}/far")
    app = native.program(root / "app", REPORTER, middle, leaf, f"{RPATH}{root}/near")
    assert near in libraries(app)


def test_libraries_may_need_each_other(root, leaf):
    middle = native.library(root / "libmiddle.so", "", leaf)
    circular = native.library(root / "libleaf.so", "", middle)
    app = native.program(root / "app", REPORTER, middle, RPATH + "$ORIGIN")
    assert {middle, circular} <= libraries(app)


@pytest.mark.parametrize(
    ("text", "folder"),
    [("${ORIGIN}/../lib", "lib"), ("$ORIGINé", "biné"), ("/none:$ORIGIN", "bin")],
)
def test_origin(root, leaf, text, folder):
    copy = place(leaf, root / folder)
    assert copy in libraries(native.program(root / "bin/app", REPORTER, leaf, RUNPATH + text))


def test_a_librarys_origin_is_the_links_folder_and_a_programs_is_its_own(root, leaf):
    copy, _ = place(leaf, root / "links/more"), place(leaf, root / "real/more")
    middle = native.library(root / "real/libmiddle.so", "", leaf, RUNPATH + "$ORIGIN/more")
    (root / "links/libmiddle.so").symlink_to("../real/libmiddle.so")
    app = native.program(root / "app", REPORTER, middle, RUNPATH + "$ORIGIN/links")
    assert {copy, middle} <= libraries(app)


@pytest.mark.parametrize("name", ["with space", "büro 計算", os.fsdecode(b"latin-\xe9"), "[a]*"])
def test_odd_folder_names(root, leaf, plain, name):
    copy = place(leaf, root / name)
    assert copy in libraries(native.program(root / "app", REPORTER, leaf, f"{RPATH}{root}/{name}"))
    assert copy in libraries(plain, LD_LIBRARY_PATH=str(root / name))


@pytest.mark.parametrize("text", [".", "/none:", ":/none", "/none;.", "../here//"])
def test_library_path_may_be_relative(root, leaf, plain, text):
    copy = place(leaf, root / "here")
    assert copy in libraries(plain, cwd=root / "here", LD_LIBRARY_PATH=text)


def test_a_needed_path_is_taken_from_the_working_directory(root):
    copy = native.build(root / "lib/libbare.so", "", "-shared")
    assert copy in libraries(native.program(root / "app", REPORTER, "lib/libbare.so"), cwd=root)


def test_preloading(root, leaf, plain):
    copy, _ = place(leaf, root / "first"), place(leaf, root / "second")
    (root / "junk.so").write_text("junk")
    preload = f"/none.so {root}/junk.so:{copy} libm.so.6"
    found = libraries(plain, LD_PRELOAD=preload, LD_LIBRARY_PATH=f"{root}/second")
    assert copy in found
    assert any("libm.so" in path for path in found)


def test_the_sites_preload_file(root, leaf, plain, monkeypatch):
    (root / "preload").write_text(f"# libm.so.6\n{leaf}\n")
    monkeypatch.setattr(closure, "PRELOAD_FILE", str(root / "preload"))
    found = closure.resolve(plain, {}, "/")
    assert (found.missing, found.uses("libleaf.so"), found.uses("libm.so*")) == ((), True, False)


def test_the_cache_comes_after_the_library_path(root, leaf, plain, monkeypatch):
    monkeypatch.setattr(ldcache, "read", lambda **_: {"libleaf.so": leaf, "libc.so.6": "/gone"})
    copy = place(leaf, root)
    for env, expected in [({}, leaf), ({"LD_LIBRARY_PATH": str(root)}, copy)]:
        found = closure.resolve(plain, env, "/")
        assert found.missing == ()
        assert [m.real_path for m in found.members if m.name == "libleaf.so"] == [expected]


def test_nodefaultlib(root):
    app = native.program(root / "app", REPORTER, "-Wl,-z,nodefaultlib")
    assert missing(app) == [("libc.so.6", "app")]


def test_every_build_for_a_level_of_cpu_is_taken(root, leaf, plain):
    tuned = place(leaf, root / "glibc-hwcaps/x86-64-v2")
    assert tuned in libraries(plain, LD_LIBRARY_PATH=str(root))
    general = place(leaf, root)
    found = closure.resolve(plain, {"LD_LIBRARY_PATH": str(root)}, "/")
    assert {tuned, general} <= {member.real_path for member in found.members}


@pytest.mark.parametrize("kind", ["32-bit", "32-bit header", "foreign", "dangling"])
def test_what_the_loader_passes_over(root, leaf, plain, kind):
    good, decoy, data = place(leaf, root / "good"), root / "libleaf.so", Path(leaf).read_bytes()
    if kind == "32-bit":
        native.library(decoy, "int x;", "-m32", "-nostdlib")
    elif kind == "dangling":
        decoy.symlink_to("gone")
    else:
        decoy.write_bytes(native.foreign(data) if kind == "foreign" else b"\x7fELF\1" + data[5:])
    assert good in libraries(plain, LD_LIBRARY_PATH=f"{root}:{root}/good")


@pytest.mark.parametrize("kind", ["empty", "text", "cut off", "folder"])
def test_what_stops_the_loader(root, leaf, plain, kind):
    place(leaf, root / "good")
    decoy, data = root / "libleaf.so", Path(leaf).read_bytes()
    if kind == "folder":
        decoy.mkdir()
    else:
        decoy.write_bytes({"empty": b"", "text": b"INPUT(x)\n" * 99, "cut off": data[:200]}[kind])
    env = {"LD_LIBRARY_PATH": f"{root}:{root}/good"}
    assert run(plain, env).returncode == 127
    with pytest.raises(BadElfError) as caught:
        closure.resolve(plain, env, "/")
    assert str(decoy) in caught.value.message


def test_a_library_that_lost_its_section_table_still_loads(root, leaf, plain):
    data = Path(leaf).read_bytes()
    (root / "libleaf.so").write_bytes(data[: native.loaded_size(data)])
    assert str(root / "libleaf.so") in libraries(plain, LD_LIBRARY_PATH=str(root))


def test_a_missing_library(plain):
    assert missing(plain) == [("libleaf.so", "app")]


def test_a_missing_loader(root):
    app = native.program(root / "app", REPORTER, "-Wl,--dynamic-linker=/none/ld.so")
    assert [name for name, _ in closure.resolve(app, {}, "/").missing] == ["/none/ld.so"]


def test_open_mpis_components_are_included(root):
    app = native.program(root / "app", compiler="mpicc")
    found = closure.resolve(app, {}, "/")
    late = {os.path.basename(member.path) for member in found.members if member.late}
    assert {"mca_pml_ob1.so", "mca_btl_vader.so", "mca_btl_tcp.so", "mca_coll_tuned.so"} <= late
    assert any(name.startswith("libpmix") for name in late)
    assert not late & {"mca_pml_ucx.so", "mca_btl_ofi.so", "mca_plm_rsh.so"}
    assert found.missing == ()
    assert found.uses("libopen-pal*")
