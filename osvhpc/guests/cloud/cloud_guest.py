"""A cloud image as a guest: an overlay on the image, a seed, and the host's folders mounted in."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
from pathlib import Path

from msgspec.structs import replace

from osvhpc.core import tools
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import is_within
from osvhpc.guests import boot_disks, mpi
from osvhpc.guests.cloud import metadata, seed, ssh
from osvhpc.guests.cloud.cloud_lifecycle import DATA, CloudLifecycle
from osvhpc.guests.cloud.seed import Account, Mount, Seed
from osvhpc.guests.linux import host_files, linux_guest
from osvhpc.guests.plan import GuestPlan, GuestRequest
from osvhpc.vm.spec import Disk, Share, UserNetwork

OVERLAY, SEED = "overlay.qcow2", "seed.iso"
_MOST_SHARES = 16
_OPTIONS = {
    "9p": "trans=virtio,version=9p2000.L,msize=512000,access=any,cache=mmap",
    "virtiofs": "",
}
_JOB_VARIABLES = ("PBS_", "SLURM_")
# Sharing these would hide the image's system. Folders inside _NOT_COVERED can still be shared,
# and folders inside _NOT_ENTERED cannot.
_NOT_COVERED = ("/", "/usr", "/usr/local", "/var", "/var/lib", "/etc", "/run")
_NOT_ENTERED = (
    *("/proc", "/sys", "/dev", "/boot", "/usr/libexec"),
    *(f"{usr}/{name}" for usr in ("", "/usr") for name in ("bin", "sbin", "lib", "lib64")),
)


def _account(home: str) -> Account:
    user, group = f"user{os.getuid()}", f"group{os.getgid()}"
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.getuid()).pw_name
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(os.getgid()).gr_name
    return Account(user, os.getuid(), group, os.getgid(), home)


def shared_folders(request: GuestRequest) -> list[str]:
    """Those asked for, and the ranks' working folders, homes and programs' folders."""
    asked = request.settings.vm.share
    for folder in asked:
        if folder in _NOT_COVERED or is_within(folder, _NOT_ENTERED):
            raise UsageError(f"share={folder} would hide the image's own system", "leave it out")
    wanted = set(asked)
    for rank in request.ranks:
        named = os.path.dirname(os.path.join(rank.cwd, rank.argv[0]))
        wanted |= {rank.cwd, rank.env.get("HOME", "/"), os.path.dirname(rank.program), named}
    by_nfs = [mount.target for mount in request.settings.cloud.nfs]
    folders: list[str] = []
    for folder in sorted(os.path.normpath(each) for each in wanted if os.path.isabs(each)):
        covered = folder in _NOT_COVERED or is_within(folder, [*_NOT_ENTERED, *by_nfs, *folders])
        if not covered and os.path.isdir(folder):
            folders.append(folder)
    if len(folders) > _MOST_SHARES:
        raise UsageError(
            f"more than {_MOST_SHARES} folders are shared", "share one that holds them"
        )
    return folders


def _scripts(request: GuestRequest) -> dict[str, bytes]:
    vm, site = request.settings.vm, request.settings.cloud
    paths = {
        "vm_prologue": vm.vm_prologue,
        "vm_epilogue": vm.vm_epilogue,
        "guest_prologue": site.guest_prologue,
        "guest_epilogue": site.guest_epilogue,
    }
    try:
        return {name: Path(path).read_bytes() for name, path in paths.items() if path}
    except OSError as error:
        message = f"the script {error.filename} cannot be read: {error.strerror}"
        raise OsvhpcError(message, "check its path in --vm, or in the site's settings") from None


def _data_disk(path: str | None) -> tuple[Disk, ...]:
    if not path:
        return ()
    if not os.path.isfile(path) or not os.access(path, os.R_OK | os.W_OK):
        raise UsageError(
            f"disk={path} is not a file that you can write", "`mkfs.ext4 FILE 10G` makes one"
        )
    return (Disk(Path(path), boot_disks.format_of(Path(path)), "kept", "data"),)


def describe(request: GuestRequest, shares: tuple[Share, ...]) -> Seed:
    vm, site, env = request.settings.vm, request.settings.cloud, request.ranks[0].env
    mounts = [Mount(share.tag, share.folder, share.by, _OPTIONS[share.by]) for share in shares]
    mounts += [
        Mount(m.source, m.target, "nfs", f"retry=0,{m.options}".rstrip(",")) for m in site.nfs
    ]
    place = request.place
    return Seed(
        hostname=place.name,
        account=_account(env.get("HOME", "/")),
        keys=ssh.job_keys(place.common or request.folder),
        mounts=tuple(
            sorted(
                mounts + ([DATA] if vm.disk and place.first else []), key=lambda mount: mount.target
            )
        ),
        dns=site.dns,
        ntp=site.ntp,
        environment={name: value for name, value in env.items() if name.startswith(_JOB_VARIABLES)},
        scripts=_scripts(request),
        users_own=metadata.read(vm.metadata, site.metadata_keys) if vm.metadata else {},
        number=place.number,
        guests=place.guests,
    )


def _has_network(request: GuestRequest) -> bool:
    """The site's own servers are not the internet, so working offline leaves them in reach."""
    wanted, site = request.settings.network, request.settings.cloud
    if wanted == "none" and site.nfs:
        raise UsageError(
            f"with network=none, the guest cannot mount the site's {site.nfs[0].source}",
            "set network to auto or outbound",
        )
    return linux_guest.has_network(request) or (
        wanted == "auto" and any((site.nfs, site.dns, site.ntp))
    )


def _system_disk(image: Path, folder: Path | None) -> Disk:
    """An overlay on the image. With no FOLDER it has no name, and so cannot be left behind."""
    if not folder:
        return Disk(image, boot_disks.format_of(image), "dropped")
    if not (overlay := folder / OVERLAY).exists():
        backing = ("-b", image.resolve(), "-F", boot_disks.format_of(image))
        tools.run(["qemu-img", "create", "-f", "qcow2", *backing, overlay], "qemu-utils")
    return Disk(overlay, "qcow2", "kept")


def _for_script(request: GuestRequest) -> GuestRequest:
    """Points a job script's node file and mpirun at the job's guests, in place of its nodes."""
    ranks = []
    for rank in request.ranks:
        env = {n: v for n, v in rank.env.items() if not n.startswith(("OSVHPC_", "TMPDIR"))}
        env |= {
            "PBS_NODEFILE": seed.NODE_FILE,
            "OMPI_MCA_orte_default_hostfile": seed.HOSTFILE,
            "OMPI_MCA_ras": "^slurm,tm",
            "OMPI_MCA_plm": "rsh",
        }
        if request.place.number:
            env |= {f"OMPI_MCA_{part}_tcp_if_include": mpi.JOB_NETWORK for part in ("btl", "oob")}
        env = mpi.defaults(request) | env
        ranks.append(rank._replace(env=env) if rank.role == "script" else rank)
    return replace(request, ranks=tuple(ranks))


def prepare(request: GuestRequest) -> GuestPlan:
    vm = request.settings.vm
    image = boot_disks.find(vm.img or vm.distro or "", request.settings.cloud.image_pool)
    boot_disks.require_bootable(image)
    by = host_files.for_image(request.settings, request.machine.qemu)
    folders = [] if by == "none" else shared_folders(request)
    shares = tuple(Share(f"host{n}", folder, by) for n, folder in enumerate(folders))
    data, described = _data_disk(vm.disk), describe(request, shares)
    lifecycle = CloudLifecycle(request, described)
    disks = request.place.disks and request.place.disks / request.place.name
    (folder := disks or request.folder).mkdir(0o700, parents=True, exist_ok=True)
    if not (folder / SEED).exists():  # or the guest is up, and these ranks come later
        seed.write(described, linux_guest.runtime_files(), folder / SEED)
    machine = linux_guest.machine(request)._replace(
        disks=(
            _system_disk(image, disks),
            Disk(folder / SEED),
            *(data if request.place.first else ()),
        ),
        shares=shares,
        # The network is down until the seed has been read, so no image can ask a metadata address.
        network=UserNetwork(_has_network(request), ssh=True, gated=True),
        smbios_serial="ds=nocloud",
    )
    ranks = linux_guest.ranks(_for_script(request), host_rights=False)
    return GuestPlan(image.name, machine, ranks, lifecycle, "image_timeout", relies_on=(image,))
