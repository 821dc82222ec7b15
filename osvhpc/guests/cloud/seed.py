"""The NoCloud seed of a cloud image: what cloud-init is told, and the disk that tells it."""

from __future__ import annotations

import base64
import io
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pycdlib
import yaml

from osvhpc.guests.cloud import metadata
from osvhpc.guests.cloud.ssh import Keys
from osvhpc.guests.linux import linux_guest
from osvhpc.net import addresses
from osvhpc.vm import qemu

LABEL = "cidata"
MOUNTED_AT = "/run/osvhpc-seed"
SCRIPTS = "/usr/local/lib/osvhpc"
NODE_FILE, HOSTFILE = "/etc/osvhpc/nodes", "/etc/osvhpc/hostfile"
_USER_KEY = "/etc/ssh/osvhpc_user_key"
_AUTHORIZED_KEYS = "/etc/ssh/osvhpc_authorized_keys"

_START_RUNTIME = (
    f"mkdir -p {MOUNTED_AT} && mount -o ro -t iso9660 LABEL={LABEL} {MOUNTED_AT} && "
    f"(setsid {MOUNTED_AT}{linux_guest.LOADER} "
    f"--library-path {MOUNTED_AT}{linux_guest.RUNTIME_FOLDER} "
    f"{MOUNTED_AT}{linux_guest.RUNTIME} </dev/null >/dev/ttyS0 2>&1 &)"
)
# sshd takes the first value that it finds, and that of RHEL 8 has no sshd_config.d.
_TRUST_KEYS = f'[ ! -e "$1" ] || sed -i "1i AuthorizedKeysFile {_AUTHORIZED_KEYS}/%u" "$1"'
# The image may already have an account with the user's name or uid, which is then removed.
_REMOVE_CLASHING_USERS = (
    'for old in $(getent passwd "$1" "$2" | cut -d: -f1 | sort -u); do userdel -f "$old"; done; '
    'getent group "$4" >/dev/null || groupadd -g "$4" "$3" || groupadd -g "$4" "group$4"'
)
# A disk has its file system on itself or on its first partition.
_MOUNT = (
    'mountpoint -q "$2" && exit; mkdir -p "$2" || exit; source=$1; '
    '[ -b "$1"1 ] && source="$1"1; mount -t "$3" ${4:+-o "$4"} "$source" "$2"'
)
_MOUNT_ALL = f"{SCRIPTS}/mount"


class Account(NamedTuple):
    name: str
    uid: int
    group: str
    gid: int
    home: str


class Mount(NamedTuple):
    source: str
    target: str
    kind: str
    options: str

    def command(self) -> list[str]:
        """Mounts it, unless it is mounted."""
        return _script(_MOUNT, *self)


@dataclass(frozen=True)
class Seed:
    hostname: str
    account: Account
    keys: Keys
    mounts: tuple[Mount, ...]
    dns: tuple[str, ...]
    ntp: tuple[str, ...]
    environment: Mapping[str, str]
    scripts: Mapping[str, bytes]
    """By their names in SCRIPTS."""
    users_own: Mapping[str, Any]
    number: int = 0
    """On the job's network."""
    guests: tuple[tuple[str, int, int], ...] = ()
    """The name, number and slots of each guest of the job."""


def _file(path: str, content: bytes, mode: str = "0644") -> dict[str, str]:
    text = base64.b64encode(content).decode()
    return {"path": path, "encoding": "b64", "content": text, "permissions": mode}


def _peer_files(seed: Seed) -> list[dict[str, Any]]:
    """What lets a job's script in one guest start ranks in the others."""
    names = [name for name, _, _ in seed.guests]
    hosts = "".join(f"{addresses.address(number)} {name}\n" for name, number, _ in seed.guests)
    options = (f"IdentityFile {_USER_KEY}", "IdentitiesOnly yes", "StrictHostKeyChecking yes")
    client = "\n    ".join((f"Host {' '.join(names)}", *options, "UserKnownHostsFile /dev/null"))
    texts = {
        NODE_FILE: "".join(f"{name}\n" * slots for name, _, slots in seed.guests),
        HOSTFILE: "".join(f"{name} slots={slots}\n" for name, _, slots in seed.guests),
        "/etc/ssh/ssh_config.d/00-osvhpc.conf": f"{client}\n",
        "/etc/ssh/ssh_known_hosts": f"{','.join(names)} {seed.keys.host_public}",
    }
    hosts = hosts if seed.number else f"127.0.1.1 {seed.hostname}\n"
    files = [_file(path, text.encode()) for path, text in texts.items()]
    return [
        {**_file("/etc/hosts", f"127.0.0.1 localhost\n{hosts}".encode()), "append": True},
        _file(_USER_KEY, seed.keys.user_private.encode(), "0600"),
        *(files if names else ()),
    ]


def _files(seed: Seed) -> list[dict[str, str]]:
    exports = [
        f"export {n}={shlex.quote(v)}\n" for n, v in seed.environment.items() if n.isidentifier()
    ]
    # The `mounts` module takes no awkward path, and has systemd reload all its units.
    mounts = "".join(f"{shlex.join(mount.command())}\n" for mount in seed.mounts)
    return [
        _file(_MOUNT_ALL, os.fsencode(f"#!/bin/sh\n{mounts}true\n"), "0755"),
        _file("/etc/profile.d/osvhpc-job.sh", os.fsencode("".join(exports))),
        # The home is the host's, so no key of the job's may be written there.
        _file(_AUTHORIZED_KEYS + f"/{seed.account.name}", seed.keys.user_public.encode()),
        *(_file(f"{SCRIPTS}/{name}", content, "0755") for name, content in seed.scripts.items()),
    ]


def _users(account: Account) -> dict[str, Any]:
    if not account.uid:
        return {"users": [{"name": "root", "lock_passwd": False}], "disable_root": False}
    user = {
        "name": account.name,
        "uid": account.uid,
        "primary_group": str(account.gid),
        "create_groups": False,
        "homedir": account.home,
        "no_create_home": True,
        "shell": "/bin/bash",
        "lock_passwd": True,
    }
    return {"users": [user]}


def _script(text: str, *arguments: object) -> list[str]:
    return ["sh", "-c", text, "sh", *map(str, arguments)]


def user_data(seed: Seed) -> dict[str, Any]:
    """Folders are mounted last, so that no step of cloud-init's writes in a host's folder."""
    ours = {
        "hostname": seed.hostname,
        "manage_etc_hosts": False,
        **_users(seed.account),
        "ssh_pwauth": False,
        "ssh_deletekeys": True,
        "ssh_genkeytypes": ["ed25519"],
        "ssh_keys": {
            "ed25519_private": seed.keys.host_private,
            "ed25519_public": seed.keys.host_public,
        },
        "no_ssh_fingerprints": True,
        "ssh": {"emit_keys_to_console": False},
        "ntp": {"enabled": True, "servers": list(seed.ntp)} if seed.ntp else {"enabled": False},
        "growpart": {"mode": "off"},
        "resize_rootfs": False,
        "bootcmd": [
            _script(_START_RUNTIME),
            _script(_TRUST_KEYS, "/etc/ssh/sshd_config"),
            *([_script(_REMOVE_CLASHING_USERS, *seed.account[:4])] if seed.account.uid else []),
        ],
        "write_files": _files(seed) + _peer_files(seed),
        "runcmd": [["chown", str(seed.account.uid), _USER_KEY], [_MOUNT_ALL]],
    }
    merged: dict[str, Any] = metadata.merge(ours, dict(seed.users_own))
    return merged


def network_config(seed: Seed) -> dict[str, Any]:
    subnet = {
        "type": "static",
        "address": f"{qemu.ADDRESS}/{qemu.PREFIX}",
        "gateway": qemu.GATEWAY,
        "dns_nameservers": list(seed.dns or [qemu.RESOLVER]),
    }
    devices = [{"type": "physical", "name": "eth0", "mac_address": qemu.MAC, "subnets": [subnet]}]
    if seed.number:
        own = {"type": "static", "address": f"{addresses.address(seed.number)}/{addresses.PREFIX}"}
        mac = addresses.mac(seed.number).hex(":")
        devices.append({"type": "physical", "name": "eth1", "mac_address": mac, "subnets": [own]})
    return {"version": 1, "config": devices}


def documents(seed: Seed) -> dict[str, bytes]:
    identity = {"instance-id": f"osvhpc-{os.urandom(8).hex()}", "local-hostname": seed.hostname}
    return {
        "user-data": b"#cloud-config\n" + yaml.safe_dump(user_data(seed), encoding="utf-8"),
        "meta-data": yaml.safe_dump(identity, encoding="utf-8"),
        "network-config": yaml.safe_dump(network_config(seed), encoding="utf-8"),
    }


def write(seed: Seed, runtime: Mapping[str, str], path: Path) -> None:
    """RUNTIME is paths on the disk, with the host files that belong there."""
    files = {f"/{name}": data for name, data in documents(seed).items()}
    files |= {name: Path(source).read_bytes() for name, source in runtime.items()}
    disk = pycdlib.PyCdlib()
    disk.new(vol_ident=LABEL, rock_ridge="1.09")
    disk.add_directory(
        linux_guest.RUNTIME_FOLDER.upper(), rr_name=linux_guest.RUNTIME_FOLDER.lstrip("/")
    )
    for index, (name, data) in enumerate(files.items()):
        folder, _, base = name.rpartition("/")
        place = f"{folder.upper()}/F{index}.;1"
        disk.add_fp(io.BytesIO(data), len(data), place, rr_name=base, file_mode=0o100500)
    disk.write(str(path))
    disk.close()
