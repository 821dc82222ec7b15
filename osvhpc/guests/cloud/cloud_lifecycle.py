"""What happens in a cloud guest around the ranks: cloud-init, mounts, the site's scripts, /data."""

from __future__ import annotations

import asyncio
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.cloud import ssh
from osvhpc.guests.cloud.seed import SCRIPTS, Mount, Seed
from osvhpc.guests.linux import linux_guest
from osvhpc.guests.plan import GuestRequest

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine
    from plm_osvrest.client import RestClient

DATA = Mount("/dev/vdc", "/data", "auto", "")  # after the system and the seed
_RESULT = "/run/cloud-init/result.json"
_POLL_SECONDS = 0.25
# cloud-init starts the runtime long before the console shows any of these.
_BOOTED = re.compile(rb"\S login: |Cloud-init v\. \S+ (finished|running .modules:)")
_GRACE_SECONDS = 10
# mkfs leaves a file system to root, which would keep the user from writing to their own disk.
_CHOWN = '[ "$(stat -c %u "$1")" != 0 ] || chown "$2" "$1"'
_UNMOUNT = (
    '! mountpoint -q "$1" || umount "$1" || { kill -9 $(find /proc/[0-9]*/cwd /proc/[0-9]*/fd '
    '\\( -lname "$1" -o -lname "$1/*" \\) 2>/dev/null | cut -d/ -f3); sleep 0.2; umount "$1"; }'
)
_HINTS = {
    "9p": "if the image's kernel has no 9p, give share_by=virtiofs",
    "virtiofs": "if the image's kernel has no virtiofs, give share_by=9p",
    "nfs": "the export must allow this node and unprivileged ports (`insecure`); any user of the "
    "node can then claim any uid on it, so add `all_squash` and export nothing private",
    "auto": "the disk needs a file system, on it or on its first partition",
}


class CloudLifecycle(linux_guest.LinuxLifecycle):
    def __init__(self, request: GuestRequest, seed: Seed) -> None:
        super().__init__(request)
        self.seed = seed

    def hook_path(self, key: str, path: str) -> str:
        return f"{SCRIPTS}/{key}"

    async def hopeless(self, console: Path) -> str:
        while not (console.exists() and _BOOTED.search(console.read_bytes())):
            await asyncio.sleep(_POLL_SECONDS)
        await asyncio.sleep(_GRACE_SECONDS)
        return "it booted without reading its seed, so it has no cloud-init, or none for NoCloud"

    async def _await_cloud_init(self, client: RestClient) -> list[str]:
        """Returns its errors."""
        while not (result := await client.read_file(_RESULT)):
            await asyncio.sleep(_POLL_SECONDS)
        return list(json.loads(result)["v1"]["errors"])

    async def _require_mounts(self, client: RestClient) -> None:
        """One that cloud-init failed to mount is tried again, which gives the reason."""
        for mount in self.seed.mounts:
            status, output = await linux_guest.run_as_root(client, *mount.command())
            if status:
                reason = output.partition("\n")[0]
                raise OsvhpcError(f"cannot mount {mount.target}: {reason}", _HINTS[mount.kind])

    async def _run_site_script(self, client: RestClient, name: str) -> None:
        if name in self.seed.scripts:
            status, output = await linux_guest.run_as_root(client, f"{SCRIPTS}/{name}")
            if status:
                message = f"the site's {name} ended with status {status}: {output[-500:]}"
                raise OsvhpcError(message, "tell the site's administrators")

    async def set_up(self, client: RestClient, machine: Machine) -> None:
        await super().set_up(client, machine)
        await machine.open_gate()
        seed = self.seed
        ssh.write_config(
            machine.folder, seed.hostname, seed.account.name, await machine.ssh_port(), seed.keys
        )
        owner = f"{seed.account.uid}:{seed.account.gid}"
        errors = await self._await_cloud_init(client)
        await self._require_mounts(client)
        if DATA in seed.mounts:
            await linux_guest.run_as_root(client, "sh", "-c", _CHOWN, "sh", DATA.target, owner)
        if errors:
            raise OsvhpcError(f"cloud-init failed: {errors[0]}", "check the metadata file")
        await self._run_site_script(client, "guest_prologue")

    async def wind_up(self, client: RestClient) -> None:
        try:
            await self._run_site_script(client, "guest_epilogue")
        finally:
            await self.rescue(client)

    async def rescue(self, client: RestClient) -> None:
        await super().rescue(client)
        if DATA in self.seed.mounts:
            status, output = await linux_guest.run_as_root(
                client, "sh", "-c", _UNMOUNT, "sh", DATA.target
            )
            if status:
                raise OsvhpcError(
                    f"cannot unmount {DATA.target}: {output}", "check the disk with fsck"
                )
