"""A real NFS server, nfs-ganesha, in namespaces of its own: it listens on every address."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.guests import STRICT
from tests.vm.harness import wait_until

OWNER = (4321, 8765)
_EXPORT = """
EXPORT {{
    Export_Id = {number}; Path = "{path}"; Pseudo = "{path}"; Filesystem_Id = 77.{number};
    Access_Type = None; Squash = No_Root_Squash; SecType = sys; Attr_Expiration_Time = 0;
    CLIENT {{ Clients = {clients}; Access_Type = RW; }}
    FSAL {{ Name = VFS; }}
}}
"""
_SETTINGS = """
NFS_CORE_PARAM {{ Protocols = 3, 4; Enable_NLM = false; Enable_RQUOTA = false; }}
NFSv4 {{ Graceless = true; Only_Numeric_Owners = true; RecoveryRoot = "{folder}/recovery"; }}
NFS_KRB5 {{ Active_krb5 = false; }}
MDCACHE {{ Dir_Chunk = 0; }}
"""
_START = """
ip link set lo up && mount -t tmpfs none /run && mkdir /run/rpcbind && rpcbind &&
exec ganesha.nfsd -F -f "$0/ganesha.conf" -L "$0/ganesha.log" -p "$0/ganesha.pid"
"""


@dataclass(frozen=True)
class Server:
    export: Path
    forbidden: Path
    """Exported to another client."""
    enter: list
    """Runs the words that follow it in the server's network."""


@contextlib.contextmanager
def serving(folder):
    if os.getuid() or not shutil.which("ganesha.nfsd"):
        reason = "the NFS tests need root, and Debian's nfs-ganesha and nfs-ganesha-vfs"
        (pytest.fail if STRICT else pytest.skip)(reason)
    exports = {folder / "export": "127.0.0.1", folder / "forbidden": "192.0.2.1"}
    text = _SETTINGS.format(folder=folder)
    for number, (path, clients) in enumerate(exports.items(), 1):
        path.mkdir()
        path.chmod(0o777)
        text += _EXPORT.format(number=number, path=path, clients=clients)
    (folder / "ganesha.conf").write_text(text)
    private = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child"]
    process = subprocess.Popen([*private, "sh", "-c", _START, folder], stdin=subprocess.DEVNULL)
    log = folder / "ganesha.log"

    def is_up():
        assert process.poll() is None, log.read_text() if log.exists() else "no namespace"
        return log.exists() and "NFS SERVER INITIALIZED" in log.read_text()

    try:
        wait_until(is_up, 60)
        yield Server(*exports, ["nsenter", f"--net=/proc/{process.pid}/ns/net"])
    finally:
        process.kill()
        process.wait()
