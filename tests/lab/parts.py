"""What the lab node is made of: Debian 13's emulator, file server and kernel, unpacked once.

The emulator must be this recent. Under QEMU 7.2's, the memory of nested guests is corrupted.
"""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from osvhpc.composer.boot import linux_boot
from osvhpc.core import tools
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import PARTIAL, locked
from osvhpc.packages.kernels import linux_kernels

SUITE = "trixie"
FOLDER = Path(
    os.environ.get("OSVHPC_TEST_LAB")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "osvhpc-lab")
).absolute()
ROOT = FOLDER / "parts-1"
"""The number goes up whenever the contents should change."""
_PACKAGES = ("qemu-system-x86", "virtiofsd", "linux-image-amd64", "busybox-static")


def built_once(target, fill):
    """The folder TARGET. If it is missing, FILL makes it from Debian's packages, under a name
    that it is given."""
    with locked(FOLDER / f".{target.name}.lock"):
        if target.exists():
            return target
        if settings.offline():
            raise OsvhpcError(
                f"{target} is missing, and OSVHPC_OFFLINE is set, so no packages are fetched",
                "run `make test` or `make test-all`, which build what their tests need",
            )
        print(f"lab: building {target} from Debian's packages", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=FOLDER) as scratch:
            fill(Path(scratch, "root"))
            shutil.move(Path(scratch, "root"), target)
    return target


def _unpack(root):
    # No package's script runs, so this needs no root and cannot change the host.
    options = ("--mode=chrootless", "--variant=extract", "--architectures=amd64")
    include = f"--include={','.join(_PACKAGES)}"
    tools.run(["mmdebstrap", *options, include, SUITE, root], "mmdebstrap")
    (root / "vmlinux").write_bytes(linux_boot.unpack_kernel(kernel(root).image.read_bytes()))


def build():
    built_once(ROOT, _unpack)


def kernel(root=ROOT):
    return linux_kernels.under(root, "settings")[0]


def program(path):
    """The command for one of the unpacked programs, with its own loader and libraries."""
    libraries = ROOT / "usr/lib/x86_64-linux-gnu"
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, ROOT / path]


def qemu():
    """The command for the emulator, with its firmware."""
    firmware = ("-L", ROOT / "usr/share/qemu", "-L", ROOT / "usr/share/seabios")
    modules = f"QEMU_MODULE_DIR={ROOT}/usr/lib/x86_64-linux-gnu/qemu"
    return ["/usr/bin/env", modules, *program("usr/bin/qemu-system-x86_64"), *firmware]


def write_qemu_script(path):
    """For the `qemu` setting, so that guests get this QEMU too."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, qemu()))} "$@"\n')
    path.chmod(0o755)
