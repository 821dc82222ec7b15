"""SSH into a cloud guest, with keys that are made for the job and end with it."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

from osvhpc.core import tools

CONFIG = "ssh_config"
_NAMES = ("host_key", "host_key.pub", "user_key", "user_key.pub")


class Keys(NamedTuple):
    folder: Path
    host_private: str
    host_public: str
    user_private: str
    user_public: str


def job_keys(parent: Path) -> Keys:
    """Made by the first of the job's guests to ask."""
    folder = parent / "keys"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            (made := Path(scratch, "keys")).mkdir(0o700)
            for name in ("host_key", "user_key"):
                command = (
                    "ssh-keygen",
                    "-q",
                    "-t",
                    "ed25519",
                    "-N",
                    "",
                    "-C",
                    "osvhpc",
                    "-f",
                    name,
                )
                tools.run(command, "openssh-client", cwd=made)
            with contextlib.suppress(OSError):  # another was first
                made.rename(folder)
    return Keys(folder, *((folder / name).read_text() for name in _NAMES))


def write_config(folder: Path, hostname: str, user: str, port: int, keys: Keys) -> None:
    """With it, `ssh -F FOLDER/ssh_config guest` accepts this guest and no other."""

    def quoted(path: Path) -> str:
        text = str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
        return f'"{text}"'

    (folder / "known_hosts").write_text(f"{hostname} {keys.host_public}")
    options = {
        "HostName": "127.0.0.1",
        "Port": port,
        "User": user,
        "HostKeyAlias": hostname,
        "StrictHostKeyChecking": "yes",
        "UserKnownHostsFile": quoted(folder / "known_hosts"),
        "GlobalKnownHostsFile": "/dev/null",
        "IdentityFile": quoted(keys.folder / "user_key"),
        "IdentitiesOnly": "yes",
        "BatchMode": "yes",
    }
    lines = [f"Host guest {hostname}", *(f"    {name} {value}" for name, value in options.items())]
    (folder / CONFIG).write_text("\n".join(lines) + "\n")
