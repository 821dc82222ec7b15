"""Makes folders and images, and boots an image in a QEMU that osvhpc has no hand in."""

import io
import subprocess
from pathlib import Path

import pycdlib

from tests.guests import PROGRAMS
from tests.vm.harness import OSVHPC, PATIENCE

NATIVE = Path(__file__).parent / "native"


def folder(path, *require, files=None):
    manifest = f"name: app\ntitle: App\nauthor: Tester\nrequire: [{', '.join(require)}]\n"
    for name, content in {"meta/package.yaml": manifest, **(files or {})}.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            (path / name).write_bytes(content.read_bytes())
            (path / name).chmod(0o755)
        else:
            (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def native(name, output):
    """A program for OSv's own loader, as Capstan's packages have them."""
    words = ["cc", "-shared", "-fPIC", f"-I{PROGRAMS}", NATIVE / f"{name}.c", "-o", output]
    subprocess.run(words, check=True)
    return output


def osvhpc(kind, *words, before=(), stdin=b"", cwd=None, **env):
    command = list(map(str, [*before, *OSVHPC, *words]))
    return subprocess.run(
        command,
        input=stdin,
        cwd=cwd,
        env=kind.environment(**env),
        capture_output=True,
        timeout=PATIENCE,
    )


def compose(kind, subject, image, *options):
    done = osvhpc(kind, "compose", subject, "-o", image, *options)
    assert done.returncode == 0, done.stderr.decode()
    return image


def qemu(image, *more):
    form = "qcow2" if image.suffix == ".qcow2" else "raw"
    return [
        *("qemu-system-x86_64", "-cpu", "max", "-m", "256", "-display", "none", "-no-reboot"),
        *("-serial", "stdio", "-drive", f"file={image},if=virtio,format={form}"),
        *(more or ("-nic", "none")),
    ]


def boot(image, *more):
    """What the console shows after OSv's own first lines."""
    done = subprocess.run(qemu(image, *more), input=b"", capture_output=True, timeout=PATIENCE)
    before, mark, after = done.stdout.replace(b"\r\n", b"\n").partition(b"/osvhpc/runtime.so\n")
    assert (done.returncode, bool(mark)) == (0, True), (before, done.stderr)
    return after


def seed(path, user_data, meta_data=""):
    """As `genisoimage -joliet` names the files."""
    disk = pycdlib.PyCdlib()
    disk.new(vol_ident="CIDATA", joliet=3)
    for index, (name, text) in enumerate({"user-data": user_data, "meta-data": meta_data}.items()):
        data = text.encode()
        disk.add_fp(io.BytesIO(data), len(data), f"/F{index}.;1", joliet_path=f"/{name}")
    disk.write(str(path))
    return "-drive", f"file={path},if=virtio,format=raw"
