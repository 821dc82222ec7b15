"""The NoCloud disk that `--vm metadata=` gives an OSv image."""

from __future__ import annotations

import difflib
import io
import json
from pathlib import Path

from osvhpc.core.config import yamlfile
from osvhpc.core.config.options import CloudOptions, Settings
from osvhpc.core.errors import UsageError

# The keys that the runtime's cloud_init.c acts on.
KEYS = (
    *("hostname", "env", "bootcmd", "mounts", "write_files"),
    *("files", "runcmd", "run", "phone_home"),
)
_ISO_MARK = slice(32769, 32774)


def _check_keys(nodes: dict[str, yamlfile.YamlNode], allowed: tuple[str, ...] | None) -> None:
    for key, node in nodes.items():
        if allowed is not None and key not in allowed:
            hint = f"it allows {', '.join(allowed) or 'no key'}"
            raise node.fail(f"the site does not allow the key {key!r} in metadata", hint)
        close = difflib.get_close_matches(key.lower(), KEYS, n=1, cutoff=0.8)
        if close and key not in KEYS:
            raise node.fail(f"unknown key {key!r}", f"did you mean {close[0]}?")


def _write(user_data: bytes, name: str, path: Path) -> None:
    import pycdlib

    disk = pycdlib.PyCdlib()
    disk.new(vol_ident="cidata", rock_ridge="1.09")
    files = {"user-data": user_data, "meta-data": json.dumps({"instance-id": name}).encode()}
    for index, (file, data) in enumerate(files.items()):
        disk.add_fp(io.BytesIO(data), len(data), f"/F{index}.;1", rr_name=file)
    disk.write(str(path))
    disk.close()


def disk(settings: Settings, name: str, folder: Path) -> Path:
    """The metadata file if it is a disk, or else a disk made of it. NAME is the instance id."""
    path, keys = Path(settings.vm.metadata or ""), settings.cloud.metadata_keys
    # The default list of keys protects a Linux guest's accounts. OSv has none, so it allows all.
    allowed = None if keys == CloudOptions().metadata_keys else keys
    if not path.is_file():
        raise UsageError(f"metadata={path} is not a file", "check the path")
    with path.open("rb") as file:
        data = file.read(yamlfile.MAX_BYTES + 1)
    if data[_ISO_MARK] == b"CD001":
        if allowed is not None:
            raise UsageError("the site limits the keys of metadata", "give user-data, not a disk")
        return path
    _check_keys(yamlfile.parse(data, str(path)).mapping("the file"), allowed)
    _write(yamlfile.decode(data, str(path)).encode(), name, seed := folder / "seed.iso")
    return seed
