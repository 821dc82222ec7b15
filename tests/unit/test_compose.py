"""Planning, checking, writing and reading images, with a kernel that could not boot."""

import json
import os
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.composer.formats import qcow2
from osvhpc.composer.image import contents, image_reader, image_writer, record
from osvhpc.composer.image.image_writer import Options
from osvhpc.core.errors import NotFoundError, OsvhpcError, UsageError
from osvhpc.packages.kernels.osv_kernels import Kernel
from tests.unit import native, releases
from tests.unit.rofs_reader import read_disk
from tests.vm.composing import folder

MAIN = "int main(void) { return 0; }"


@pytest.fixture
def notices():
    return []


@pytest.fixture
def compose(tmp_path, notices):
    (place := tmp_path / "kernel").mkdir()
    (place / "loader.elf").write_bytes(releases.kernel(symbol="in_kernel"))
    (place / "loader.img").write_bytes(releases.BOOT_SECTOR.ljust(70000, b"k"))
    (runtime := place / "runtime").write_bytes(b"runtime")
    kernel = Kernel("test", "v0.57.0", "0" * 64, place)

    def write(source, output=tmp_path / "image", form="raw", **options):
        found = contents.of_folder(source, output, notices.append)
        plan = image_writer.plan(found, Options(**options), kernel, runtime, notices.append)
        image_writer.write(plan, output, form)
        return output

    return write


def script(image):
    parts = read_disk(image.read_bytes())[record.SCRIPT].decode().split("\0")
    return list(zip(parts[::2], parts[1::2], strict=False))


@pytest.mark.parametrize("form", ["raw", "qcow2"])
def test_equal_contents_give_equal_bytes(compose, tmp_path, form):
    files = {"b/größe": "text", "a": "", "c": bytes(70000)}
    one = folder(tmp_path / "one", files=files)
    other = folder(tmp_path / "other", files=dict(reversed(files.items())))
    os.utime(other / "a", (5, 5))
    first = compose(one, one / "first.img", form).read_bytes()
    assert compose(one, one / "first.img", form).read_bytes() == first
    assert compose(one, one / "second.img", form).read_bytes() == first
    assert compose(other, form=form).read_bytes() == first


def test_qemu_and_we_read_each_others_qcow2(compose, tmp_path):
    app = folder(tmp_path / "app", files={"data": random.Random(1).randbytes(300000)})
    raw, ours = compose(app), compose(app, tmp_path / "ours", "qcow2")
    subprocess.run(["qemu-img", "check", "-q", ours], check=True)
    subprocess.run(["qemu-img", "compare", "-q", "-f", "raw", raw, ours], check=True)
    theirs = tmp_path / "theirs"
    subprocess.run(["qemu-img", "convert", "-c", "-O", "qcow2", raw, theirs], check=True)
    with image_reader.opened(theirs) as image:
        assert image.read("/data") == (app / "data").read_bytes()


def test_a_qcow2_of_several_tables_is_sound(tmp_path):
    size = (3 << 30) + 512
    with (tmp_path / "large").open("w+b") as out:
        out.seek(qcow2.CLUSTER + size - 3)
        out.write(b"end")
        qcow2.wrap(out, size)
        out.flush()
        assert qcow2.Reader(out.fileno()).read(size - 4, 4) == b"\0end"
    subprocess.run(["qemu-img", "check", "-q", tmp_path / "large"], check=True)


def test_inspect_tells_what_went_in(compose, cli, tmp_path):
    app = folder(tmp_path / "app", "rest", files={"a": "12345", "b/c": "678"})
    before = json.loads(cli("inspect", compose(app, env={"A": "b"}), "--json").output)
    rest, own = before["packages"]
    assert (rest["name"], own["name"], own["size"], own["files"]) == ("rest", "app", 8, 2)
    assert (before["features"], before["env"]) == (["rest"], {"A": "b"})
    (app / "a").write_text("54321")
    text = cli("inspect", compose(app)).output
    assert rest["sha256"][:16] in text
    assert own["sha256"][:16] not in text


@pytest.mark.parametrize("form", ["raw", "qcow2"])
def test_a_damaged_image_is_an_error(compose, tmp_path, form):
    whole = compose(folder(tmp_path / "app"), form=form).read_bytes()
    content = whole.index(b"\xad\xbe\xad\xde")
    places = st.integers(0, 600) | st.integers(content, content + 40000)
    places |= st.integers(1, 4 * qcow2.CLUSTER).map(lambda back: len(whole) - back)

    @given(places, st.none() | st.binary(min_size=1, max_size=8))
    def check(at, noise):
        at = min(at, len(whole) - 1)
        tail = b"" if noise is None else noise + whole[at + len(noise) :]
        (damaged := tmp_path / "damaged").write_bytes(whole[:at] + tail)
        try:
            with image_reader.opened(damaged) as image:
                assert record.RECORD in image.tree
        except OsvhpcError as error:
            named = error.message
        else:
            return
        assert str(damaged) in named

    check()


def test_a_failure_leaves_the_old_image(compose, tmp_path):
    app = folder(tmp_path / "app")
    (place := tmp_path / "out").mkdir()
    old = compose(app, place / "image").read_bytes()
    with pytest.raises(OsvhpcError, match="clashes"):
        compose(folder(app, files={"etc/fstab/inner": "a file"}), place / "image")
    assert {path.name: path.read_bytes() for path in place.iterdir()} == {"image": old}


def test_run_then_boot_then_the_default(compose, tmp_path):
    sets = "{one: {bootcmd: /a.so $X, env: {X: 1}}, two: {bootcmd: /a.so 2}}"
    run_yaml = f"runtime: native\nconfig_set: {sets}\nconfig_set_default: one"
    app = folder(tmp_path / "app", files={"meta/run.yaml": run_yaml})
    native.library(app / "a.so", MAIN, "-nostdlib")
    assert script(compose(app))[-4:] == [
        *(("env", "X=1"), ("expand", "/a.so"), ("expand", "$X"), ("run", ";"))
    ]
    assert ("env", "X=1") not in (steps := script(compose(app, env={"X": "9"})))
    assert ("env", "X=9") in steps
    assert script(compose(app, boot=("two",)))[-2] == ("expand", "2")
    image = compose(app, boot=("two",), run="--verbose --rootfs=zfs /a.so 3 &")
    assert script(image)[-2:] == [("expand", "3"), ("run", "&")]
    line = image.read_bytes()[512:1024].partition(b"\0")[0].split()
    assert (b"--verbose" in line, b"--rootfs=zfs" in line) == (True, False)
    with pytest.raises(UsageError, match="no set 'tow'"):
        compose(app, boot=("tow",))


def test_a_missing_program_is_named(compose, tmp_path, notices):
    app = folder(tmp_path / "app", files={"script": "#!/bin/sh"})
    with pytest.raises(NotFoundError, match=r"/absent.so is not in the image\n.*/script is not"):
        compose(app, run="/absent.so; /script")
    assert compose(app, run="/absent.so", allow_missing=True).exists()
    assert notices == ["the program /absent.so is not in the image"]
    with pytest.raises(UsageError, match="needs the nfs package"):
        compose(app, run="/tools/mount-nfs.so nfs://a/b /c")


def test_osvs_loader_would_miss_a_symbol_or_a_library(compose, tmp_path):
    app = folder(tmp_path / "app")
    library = native.library(tmp_path / "libown.so", "void own(void) {}", "-nostdlib")
    calls = "int main(void) { in_kernel(); own(); }"
    native.library(app / "a.so", calls, "-nostdlib")
    with pytest.raises(NotFoundError, match=r"/a.so needs own, which neither OSv"):
        compose(app, run="/a.so")
    native.library(app / "a.so", calls, "-nostdlib", library)
    with pytest.raises(NotFoundError, match=r"/a.so needs libown.so, which is not in the image"):
        compose(app, run="/a.so")
    folder(app, files={"usr/lib/libown.so": tmp_path / "libown.so"})
    assert compose(app, run="/a.so").exists()


def test_glibcs_loader_would_miss_a_symbol_or_a_library(compose, tmp_path):
    app = folder(tmp_path / "app", "glibc")
    library = native.library(tmp_path / "libown.so", "void own(void) {}")
    native.program(app / "bin/a", "int main(void) { own(); }", library, "-Wl,-rpath,$ORIGIN/../own")
    with pytest.raises(NotFoundError, match=r"/bin/a needs libown.so"):
        compose(app)
    native.library(app / "own/libown.so", "void other(void) {}")
    with pytest.raises(NotFoundError, match=r"/bin/a needs own, which no library"):
        compose(app)
    native.library(app / "own/libown.so", "void own(void) {}")
    assert compose(app).exists()
    native.build(app / "bin/fixed", MAIN, "-no-pie")
    assert compose(app).exists()


def test_a_program_keeps_its_own_build_of_a_recipes_library(tmp_path, monkeypatch):
    prefix = tmp_path / "prefix"
    for name in ("bin", "lib", "etc"):
        (prefix / name).mkdir(parents=True)
    (prefix / "etc/controlDict").write_text("its own")
    for name in ("OpenFOAM", "finiteVolume", "meshTools", "forces"):
        words = ["cc", "-shared", "-xc", "-", "-o", prefix / f"lib/lib{name}.so"]
        subprocess.run(words, input=f"int in_{name};", text=True, check=True)
    linking = [f"-L{prefix}/lib", "-Wl,--no-as-needed,-rpath,$ORIGIN/../lib", "-lOpenFOAM"]
    words = ["cc", "-xc", "-", "-o", program := prefix / "bin/icoFoam", *linking]
    subprocess.run(words, input=MAIN, text=True, check=True)
    monkeypatch.setenv("WM_PROJECT_DIR", "/usr/share/openfoam")
    found = contents.of_program(str(program), "icoFoam", print)
    assert [each.name for each in found.resolution.packages] == ["glibc"]
    project = found.environment["WM_PROJECT_DIR"]
    assert found.tree[f"{project}/etc/controlDict"].source == prefix / "etc/controlDict"
    for name in ("libOpenFOAM.so", "libforces.so"):
        assert found.tree[f"{found.library_path[0]}/{name}"].source == prefix / "lib" / name
