"""What the small Debian cloud disk holds, and how it is set up to boot quickly."""

from __future__ import annotations

import json

from osvhpc.composer.boot import linux_boot

PACKAGES = (
    *("linux-image-amd64", "systemd", "systemd-sysv", "kmod", "e2fsprogs", "iproute2"),
    *("cloud-init", "openssh-server", "nfs-common", "netbase", "systemd-timesyncd", "ifupdown"),
    *("busybox-static", "tzdata"),
)
_MODULES = [f"{usr}/lib/modules/*/kernel" for usr in ("", "/usr")]
_UNUSED_MODULES = ("sound", "drivers", "net/wireless")
_KEPT_DRIVERS = (
    "virtio/*",
    "block/virtio*",
    "char/virtio*",
    "net/virtio*",
    "net/net_f*",
    "cdrom/*",
)
LEFT_OUT = (
    *("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*"),
    "/etc/kernel/postinst.d/initramfs-tools",
    *(f"{modules}/{part}/*" for modules in _MODULES for part in (*_UNUSED_MODULES, "arch")),
)
KEPT = tuple(f"{modules}/drivers/{each}" for modules in _MODULES for each in _KEPT_DRIVERS)

COMMAND_LINE = (
    *("rw", "console=ttyS0", "quiet", "panic=-1", "net.ifnames=0"),
    *linux_boot.QUICK_BOOT,
)
# A guest's devices are known, so the initramfs loads their drivers by name, and no udev runs.
DRIVERS = (
    *("virtio_pci", "virtio_blk", "virtio_net", "virtio_console", "9pnet_virtio", "9p"),
    *("crc32c_generic", "ext4", "isofs"),
)
INIT = b"""\
#!/busybox sh
/busybox mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do /busybox insmod $module; done
/busybox mkdir -p /root
/busybox mount -t ext4 -o noatime /dev/vda2 /root
exec /busybox switch_root /root /sbin/init
"""

# cloud-init takes longer to import than to run, so all its stages run in one process.
_STAGES = """\
#!/usr/bin/python3
import gc, os, subprocess, sys

gc.disable()
sys.modules["jsonschema"] = None  # it could only warn; `cloud-init schema` still has it
import cloudinit.distros.debian, cloudinit.sources.DataSourceNoCloud
from cloudinit.cmd.main import main


def stage(*words):
    if not os.fork():
        sys.argv = ["cloud-init", *words]
        status = main()
        sys.stdout.flush()
        os._exit(bool(status))
    os.wait()


stage("init", "--local")
subprocess.run(["ifup", "--all"])
if not os.path.exists("/etc/ssh/ssh_host_ed25519_key"):  # or the first stage did it all
    stage("init")
subprocess.run(["systemctl", "start", "ssh"])
stage("modules", "--mode=final")
"""
_STAGES_UNIT = """\
[Unit]
Description=All stages of cloud-init
Before=console-getty.service

[Service]
Type=oneshot
ExecStart=/usr/local/sbin/cloud-init-stages
RemainAfterExit=yes
TasksMax=infinity
StandardOutput=journal+console
"""
_CLOUD_INIT = {
    "datasource_list": ["NoCloud"],  # so it asks no metadata address
    "cloud_init_modules": [
        *("bootcmd", "write-files", "mounts", "set_hostname", "ca-certs", "users-groups", "ssh"),
    ],
    "cloud_config_modules": [],
    "cloud_final_modules": [
        *("ntp", "timezone", "locale", "runcmd", "package-update-upgrade-install"),
        *("write-files-deferred", "scripts-user", "final-message"),
    ],
    "locale": "C.UTF-8",
    "system_info": {"network": {"renderers": ["eni"], "activators": ["eni"]}},
}
_WRITE_RESOLVERS = """\
#!/bin/sh
[ -z "$IF_DNS_NAMESERVERS" ] || printf 'nameserver %s\\n' $IF_DNS_NAMESERVERS >/etc/resolv.conf
"""
FILES = {
    "usr/local/sbin/cloud-init-stages": _STAGES,
    "etc/systemd/system/cloud-init-stages.service": _STAGES_UNIT,
    "etc/cloud/cloud.cfg.d/99-osvhpc.cfg": json.dumps(_CLOUD_INIT, indent=2) + "\n",
    "etc/default/locale": "LANG=C.UTF-8\n",
    "etc/systemd/timesyncd.conf.d/no-pool.conf": "[Time]\nFallbackNTP=\n",
    "etc/network/interfaces": "source /etc/network/interfaces.d/*\n",
    "etc/network/if-up.d/dns": _WRITE_RESOLVERS,
    "etc/resolv.conf": "",
    "etc/fstab": "/dev/vda2 / ext4 noatime 0 0\n",
    "etc/machine-id": "",
}
_MASKED_UNITS = (
    *("apt-daily.timer", "apt-daily-upgrade.timer", "e2scrub_all.timer", "dpkg-db-backup.timer"),
    *("fstrim.timer", "systemd-tmpfiles-clean.timer", "rpcbind.socket", "nfs-client.target"),
    *("cloud-init-hotplugd.socket", "proc-sys-fs-binfmt_misc.automount"),
    *(f"{name}.mount" for name in ("dev-hugepages", "sys-kernel-debug", "sys-kernel-tracing")),
    *(f"{name}.mount" for name in ("sys-kernel-config", "sys-fs-fuse-connections")),
    *(f"{name}.service" for name in ("networking", "e2scrub_reap", "rpcbind", "ldconfig")),
    *(f"{name}.service" for name in ("getty@tty1", "getty-static", "modprobe@", "ifupdown-pre")),
    *("kmod-static-nodes.service", "systemd-udevd-control.socket", "systemd-udevd-kernel.socket"),
    *(
        f"systemd-{name}.service"
        for name in (
            *("hwdb-update", "network-generator", "binfmt", "pstore"),
            *("sysusers", "firstboot", "random-seed", "journal-flush", "machine-id-commit"),
            *("update-utmp", "update-utmp-runlevel", "modules-load", "remount-fs", "logind"),
            *("udevd", "udev-trigger", "sysctl", "tmpfiles-setup", "tmpfiles-setup-dev"),
        )
    ),
)
_MASKED_GENERATORS = (
    *("cloud-init", "nfs-server", "rpc-pipefs", "systemd-sysv", "systemd-gpt-auto"),
    *("systemd-cryptsetup", "systemd-veritysetup", "systemd-integritysetup", "systemd-run"),
    *("systemd-hibernate-resume", "systemd-system-update", "systemd-rc-local", "systemd-getty"),
    *("systemd-fstab", "systemd-debug"),
)
_WANTED = {"cloud-init-stages": "/etc", "console-getty": "/lib"}
REMOVED = (
    *("etc/ssh/ssh_host_*", "etc/hostname", "etc/network/if-up.d/resolved"),
    "etc/systemd/system/sysinit.target.wants/systemd-timesyncd.service",  # cloud-init may start it
    "etc/systemd/system/multi-user.target.wants/ssh.service",  # started once it has host keys
)
LINKS = {
    **{f"etc/systemd/system/{unit}": "/dev/null" for unit in _MASKED_UNITS},
    **{f"etc/systemd/system-generators/{n}-generator": "/dev/null" for n in _MASKED_GENERATORS},
    **{
        f"etc/systemd/system/multi-user.target.wants/{name}.service": (
            f"{top}/systemd/system/{name}.service"
        )
        for name, top in _WANTED.items()
    },
}
