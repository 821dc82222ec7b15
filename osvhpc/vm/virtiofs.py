"""virtiofsd, for images whose kernel has no 9p. It runs as the user, and ends with QEMU."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
from pathlib import Path
from typing import IO

from osvhpc.core import tools
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import short_name
from osvhpc.core.processes import JOB_SIGNALS, die_with_parent

_FOLDERS = "/usr/libexec:/usr/lib/qemu:/usr/lib"
# QEMU's own daemon insists on being privileged, and on a /run that it can write to.
_IN_NAMESPACE = ("--user", "--map-current-user", "--keep-caps", "--mount", "sh", "-c")
_WITH_OWN_RUN = 'mount -t tmpfs tmpfs /run && exec "$@"'


def command(folder: str, fd: int) -> list[str]:
    daemon = shutil.which("virtiofsd") or shutil.which("virtiofsd", path=_FOLDERS)
    if not daemon:
        raise OsvhpcError(
            "virtiofsd was not found", "install it, or give share_by=9p if the image has 9p"
        )
    if b"--shared-dir" in subprocess.run([daemon, "--help"], capture_output=True).stdout:
        return [daemon, f"--fd={fd}", f"--shared-dir={folder}", "--sandbox=none"]
    source = folder.replace("\\", "\\\\").replace(",", "\\,")
    words = [daemon, f"--fd={fd}", "-o", f"source={source},sandbox=chroot,cache=auto"]
    if not os.geteuid():
        return words
    return [tools.find("unshare", "util-linux"), *_IN_NAMESPACE, _WITH_OWN_RUN, "sh", *words]


def start(folder: str, address: Path, log: IO[bytes]) -> subprocess.Popen[bytes]:
    with socket.socket(socket.AF_UNIX) as listener, short_name(address) as name:
        listener.bind(name)
        listener.listen()
        return subprocess.Popen(
            command(folder, listener.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            preexec_fn=die_with_parent(blocked=JOB_SIGNALS),
        )
