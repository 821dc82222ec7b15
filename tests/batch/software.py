"""A copy of osvhpc that an ordinary user can run, wherever the checkout and its Python are."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import osvhpc
from tests.guests import IMAGE, USER_STORE

CHECKOUT = Path(osvhpc.__file__).parents[1]
COMMANDS = {"osvhpc": "main", "vsub": "vsub", "vmgr": "vmgr"}
BIN = "/srv/venv/bin"


def _readable(path, folder):
    """PATH itself if all may read it, or else a copy."""
    closed = (
        "!",
        "-type",
        "l",
        "(",
        "!",
        "-perm",
        "-o=r",
        "-o",
        "-type",
        "d",
        "!",
        "-perm",
        "-o=x",
    )
    if not subprocess.check_output(["find", f"{path}/.", *closed, ")", "-print", "-quit"]):
        return path
    copy = folder / f"copy-{len(list(folder.glob('copy-*')))}"
    shutil.copytree(path, copy, symlinks=True)
    subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
    return copy


def install(folder):
    """Fills FOLDER, which nodes have at /srv. Returns what is to be mounted within, and where."""
    shown = {f"libraries/{n}": p for n, p in enumerate(sys.path) if p.endswith("-packages")}
    shown |= {f"store/{name}": USER_STORE / name for name in ("kernels", "linux")}
    python = Path(os.path.realpath(sys.executable))
    if not python.is_relative_to("/usr"):
        shown["python"] = prefix = os.path.realpath(sys.base_prefix)
        python = "/srv/python" / python.relative_to(prefix)
    mounts = {at: _readable(path, folder) for at, path in shown.items() if os.path.isdir(path)}
    for at in mounts:
        (folder / at).mkdir(parents=True)
    if IMAGE.exists():
        shutil.copyfile(IMAGE, folder / "debian.qcow2")

    venv = folder / "venv"
    packages = venv / "lib/python{}.{}/site-packages".format(*sys.version_info)
    for name in ("osvhpc", "plm_osvrest", "mpirun_shim"):
        shutil.copytree(CHECKOUT / name, packages / name)
    libraries = [f"/srv/{at}\n" for at in mounts if at.startswith("libraries/")]
    (packages / "libraries.pth").write_text("".join(libraries))
    (venv / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
    (venv / "bin").mkdir()
    (venv / "bin/python").symlink_to(python)
    for name, module in COMMANDS.items():
        script = venv / "bin" / name
        script.write_text(f"#!{BIN}/python\nfrom osvhpc.cli.{module} import main\nmain()\n")
        script.chmod(0o755)
    subprocess.run([sys.executable, "-m", "compileall", "-q", packages], check=True)
    subprocess.run(["chmod", "-R", "a+rX,go-w", venv], check=True)
    return mounts
