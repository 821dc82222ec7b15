"""Debian 13's whole stack, as a root folder that commands enter through bubblewrap."""

import hashlib
import sys
from importlib import metadata

from osvhpc.core import tools
from tests.lab import parts
from tests.lab.node import CHECKOUT

PYTHON = "3.13"
_PACKAGES = ("gcc", "libc6-dev", "python3", "qemu-system-x86", "openmpi-bin", "libopenmpi-dev")


def _install(root):
    # Through an archive, so that the files belong to the user and not to subordinate ids.
    archive = root.with_name("root.tar")
    options = ("--variant=essential", "--architectures=amd64", f"--include={','.join(_PACKAGES)}")
    tools.run(["mmdebstrap", *options, parts.SUITE, archive], "mmdebstrap")
    root.mkdir()
    tools.run(["tar", "-xf", archive, "-C", root, "--no-same-owner", "--exclude=./dev"], "tar")


def build():
    """The root, and a folder with the libraries that osvhpc needs of its Python."""
    wanted = sorted(each for each in metadata.requires("osvhpc") if "extra ==" not in each)

    def download(folder):
        options = ("--no-compile", "--only-binary=:all:", f"--python-version={PYTHON}")
        pip = (sys.executable, "-m", "pip", "install", *options, "--target", folder)
        tools.run([*pip, *wanted], "python3-pip")
        (folder / "osvhpc.pth").write_text("/checkout\n")

    name = f"debian13-python-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:8]}"
    root = parts.built_once(parts.FOLDER / "debian13-1", _install)
    return root, parts.built_once(parts.FOLDER / name, download)


def entering(*folders):
    """What to put before a command. Of the host it sees FOLDERS, the checkout and no network."""
    root, libraries = build()
    words = [tools.find("bwrap", "bubblewrap"), "--unshare-user", "--unshare-net"]
    words += ["--uid", "4242", "--gid", "4242", "--die-with-parent"]
    for name in ("usr", "etc", "var"):
        words += ["--ro-bind", root / name, f"/{name}"]
    for name in ("bin", "lib", "lib64", "sbin"):
        words += ["--symlink", f"usr/{name}", f"/{name}"]
    words += ["--bind", libraries, f"/usr/local/lib/python{PYTHON}/dist-packages"]
    words += [
        "--bind",
        CHECKOUT,
        "/checkout",
        "--bind",
        "/proc",
        "/proc",
        "--ro-bind",
        "/sys",
        "/sys",
    ]
    words += ["--dev", "/dev", "--dev-bind-try", "/dev/kvm", "/dev/kvm"]
    words += ["--tmpfs", "/tmp", "--tmpfs", "/var/tmp", "--setenv", "TMPDIR", "/tmp"]
    for folder in folders:
        words += ["--bind", folder, folder]
    return [*words, "--setenv", "PATH", "/usr/bin"]


if __name__ == "__main__":
    build()
