"""What root prepares for a job on one node, and how it is all reclaimed.

A prologue that fails makes Torque requeue the job without end, and makes Slurm drain the node.
So a failure is written down for the job to find, and the job then ends itself.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from osvhpc.batch import sizing
from osvhpc.batch.hook_request import HookRequest
from osvhpc.batch.hooks import hook_network, hook_user, ownership
from osvhpc.batch.hooks.hook_calls import Call
from osvhpc.batch.hooks.hook_network import JobBridge
from osvhpc.core import files, processes, records, tools
from osvhpc.core.config import limits
from osvhpc.core.config.options import Settings, SiteOptions
from osvhpc.core.errors import OsvhpcError, from_os_error

FORMAT = 1
MOST_TAPS = 64
_WATCH_SECONDS = 2
_GRACE_SECONDS = 10
_RESOURCES = "ledger.json"
_LOCK = ".lock"

Log = Callable[[str], None]


class Resources(NamedTuple):
    """All that a job may have on this node, written before any of it is made."""

    user: str
    env: dict[str, str]
    network: int
    taps: int
    run: str
    """Tells this run from another: a requeued job keeps its id."""


@contextlib.contextmanager
def _locked(site: SiteOptions) -> Iterator[None]:
    """A qdel can start an epilogue while the prologue still runs."""
    os.makedirs(site.hook_folder, 0o755, exist_ok=True)
    ownership.require_trusted(site.hook_folder)
    # Whoever can open a file can hold its lock, so it is not the folder, which all may read.
    lock = os.open(os.path.join(site.hook_folder, _LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def _read_resources(folder: Path) -> Resources | None:
    try:
        data = (path := folder / _RESOURCES).read_bytes()
    except FileNotFoundError:
        return None
    with records.reading(path, f"remove the job's taps and ram disk by hand, and then {folder}"):
        return records.named_tuple(records.versioned(data, path, FORMAT), Resources)


def _tell_job(folder: Path, **facts: object) -> None:
    record = {"format": FORMAT, "taps": [], "ramdisk": None, **facts}
    files.write_text(folder / "prepared.json", json.dumps(record))


def _tap_count(request: HookRequest, settings: Settings) -> int:
    """At least one for each guest, however much of the node the job has."""
    if not (settings.site.bridge and request.taps):
        return 0
    numa_nodes = len(list(Path("/sys/devices/system/node").glob("node[0-9]*")))
    wanted = numa_nodes if isinstance(request.guests, str) else request.guests
    wanted = min(limits.clamp(settings, "vms_per_node", wanted), MOST_TAPS)
    return max(wanted, -(-(os.cpu_count() or 1) // sizing.MOST_VCPUS))


def _record(call: Call, request: HookRequest, settings: Settings, folder: Path) -> Resources:
    number = hook_network.number_of(call.job)
    taps = _tap_count(request, settings)
    folder.mkdir(0o755)
    _tell_job(folder, error="it did not finish")
    for other in folder.parent.glob("[0-9]*") if taps else ():
        if (theirs := _read_resources(other)) and theirs.taps and theirs.network == number:
            raise OsvhpcError(f"job {other.name} has the same VXLAN number")
    resources = Resources(call.user, request.env, number, taps, os.urandom(8).hex())
    with files.replacing(folder / _RESOURCES) as partial:
        partial.touch(0o600)
        partial.write_text(json.dumps({"format": FORMAT, **resources._asdict()}))
    return resources


def _create(resources: Resources, request: HookRequest, site: SiteOptions, folder: Path) -> None:
    limits.require_host(site, socket.gethostname())
    user = hook_user.account(resources.user)
    facts: dict[str, object] = {}
    if resources.taps:
        network = JobBridge(resources.network, resources.taps)
        facts |= {"mtu": hook_network.create(network, site, user.pw_uid), "taps": network.taps}
    if request.ramdisk and site.ramdisk_size and "fs_type" not in site.features_off:
        (ramdisk := folder / "ramdisk").mkdir()
        options = f"size={site.ramdisk_size},uid={user.pw_uid},gid={user.pw_gid},mode=700"
        mount = ["mount", "-t", "tmpfs", "-o", f"{options},nosuid,nodev", "osvhpc", str(ramdisk)]
        tools.run(mount, "mount")
        facts["ramdisk"] = str(ramdisk)
    _tell_job(folder, **facts)


def _watch(call: Call, resources: Resources, site: SiteOptions, log: Log) -> None:
    """When a prologue fails, Torque runs no epilogue on the other nodes. So a process stays behind,
    and reclaims what is left once Torque has dropped the job."""
    caller = f"/proc/{os.getppid()}"
    if not call.job_file or not os.path.isdir(os.path.dirname(call.job_file)) or os.fork():
        return
    try:
        processes.detach()
        folder, seen = Path(site.hook_folder, call.job), time.monotonic()
        while _read_resources(folder) == resources:
            if os.path.exists(call.job_file):
                caller, seen = "", time.monotonic()
            elif os.path.exists(caller):  # Torque writes the file only after the prologue
                seen = time.monotonic()
            elif time.monotonic() - seen > _GRACE_SECONDS:
                release(call.job, site, log, only=resources)
            time.sleep(_WATCH_SECONDS)
    except Exception as error:
        log(f"job {call.job} was not reclaimed: {words_for(error)}")
    finally:
        os._exit(0)


def words_for(error: Exception) -> str:
    if isinstance(error, OSError):
        return from_os_error(error).message
    return error.message if isinstance(error, OsvhpcError) else repr(error)


def _stop(user: str, job: str, env: dict[str, str], site: SiteOptions, log: Log) -> None:
    try:
        hook_user.stop(user, job, env, site.hook_timeout)
    except (OsvhpcError, OSError) as error:
        log(f"the guests of job {job} were not stopped: {words_for(error)}")


def prologue(call: Call, settings: Settings, log: Log) -> None:
    if not (request := call.request):
        return
    site = settings.site
    folder = Path(site.hook_folder, call.job)
    release(call.job, site, log)
    with _locked(site):
        try:
            resources = _record(call, request, settings, folder)
            _watch(call, resources, site, log)
            _create(resources, request, site, folder)
        except (OsvhpcError, OSError) as error:
            _tell_job(folder, error=words_for(error))
            raise

    def is_job() -> bool:
        return _read_resources(folder) == resources

    if site.boot_in_prologue and request.complete:
        try:
            hook_user.boot(call, request, site.hook_timeout, is_job)
        except (OsvhpcError, OSError) as error:
            log(f"job {call.job} must boot its guests itself: {words_for(error)}")
        else:
            if is_job():  # else the epilogue ran during the boot
                return
        _stop(call.user, call.job, request.env, site, log)


def release(job: str, site: SiteOptions, log: Log, only: Resources | None = None) -> bool:
    """Whether there was anything to release. With ONLY, another run of the job is left alone."""
    folder = Path(site.hook_folder, job)
    if not folder.exists():
        return False
    ownership.require_trusted(str(folder))
    resources = _read_resources(folder)
    if only and resources != only:
        return False
    if resources:
        _stop(resources.user, job, resources.env, site, log)
    with _locked(site):
        if not folder.exists() or _read_resources(folder) != resources:
            return True
        # The ram disk's files are the user's, so root unmounts it without touching them.
        if os.path.ismount(ramdisk := folder / "ramdisk"):
            tools.run(["umount", "--lazy", ramdisk], "mount")
        if resources and resources.taps:
            hook_network.remove(JobBridge(resources.network, resources.taps))
        for path in folder.iterdir():
            path.rmdir() if path == ramdisk else path.unlink()
        folder.rmdir()
    return True


def epilogue(call: Call, site: SiteOptions, log: Log) -> None:
    if release(call.job, site, log):
        return
    # A job that was not sent by vsub can have started guests too.
    if call.request or os.path.lexists(f"/tmp/osvhpc-{hook_user.account(call.user).pw_uid}"):
        stop(call, site, log)


def stop(call: Call, site: SiteOptions, log: Log) -> None:
    _stop(call.user, call.job, call.request.env if call.request else {}, site, log)
