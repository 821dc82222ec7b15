"""The release's commands, options, settings and public Python API are all still there."""

import json
from pathlib import Path

import yaml

from tests.release.test_stores import holds

USERS = """\
format: 1
guest: linux
accel: tcg
network: none
kernel: v0.57.0
linux_kernel: kernels
qemu: /opt/qemu
mpirun: mpirun.openmpi
boot_timeout: 61
image_timeout: 301s
cache_size: 1.5G
repositories: [/srv/a, "github:a/b"]
sample_interval: 0.5
batch: slurm
vm:
  ram: 2G
  vcpus: 3
  img: /srv/a.qcow2
  distro: debian
  share: /a:/b
  share_by: virtiofs
  metadata: user-data
  disk: /scratch/disk
  vm_prologue: before.sh
  vm_epilogue: after.sh
  vms_per_node: 2
  vcpu_pinning: off
  fs_type: ramdisk
  iocm: yes
  iocm_min_cores: 2
  iocm_max_cores: 3
  vrdma: enabled
  unclot: on
  unclot_shmem: 64M
  fabric: switch
  orted: guest
  spare_nodes: 1
  checkpoint: 600
  restore: 21.head
  arch: x86_64
  hypervisor: skvm
  keep_alive: true
"""
SITES = """\
limits: {ram: 512M..64G, vcpus: 32, distro: [osv, debian], disk: [/scratch]}
site:
  host_cores: 1
  host_ram: 1G
  hook_folder: /run/hooks
  vrdma_devices: [/run/vrdma0, "0000:03:00.0"]
  user_images: true
  excluded_hosts: [login*]
  features_off: [iocm]
  bridge: br0
  vxlan_group: 239.1.2.3
  vxlan_port: 4789
  ramdisk_size: 8G
  boot_in_prologue: true
  hook_timeout: 20
cloud:
  image_pool: /srv/images
  metadata_keys: [runcmd]
  nfs: ["server:/home /home vers=3"]
  dns: [192.0.2.1]
  ntp: [time.example]
  guest_prologue: /srv/before.sh
  guest_epilogue: /srv/after.sh
"""
# The other values that a key can have, and the other spellings of keys.
VM_LISTS = (
    "distro=osv,share_by=9p,fabric=tap,fs_type=sharedfs,vms_per_node=numa,iocm_min=2,iocm_max=4",
    "distro=ubuntu,share_by=none,fabric=host,orted=host,hypervisor=kvm,io_min_cores=2,io_max_cores=4",
    "distro=redhat,RAM=2048,vcpu_pinning=auto,unclot=disabled",
    "distro=centos,vcpu_pinning=/srv/map,disk=/a\\,b=c",
)


def test_commands_options_and_the_python_api(installed):
    def interface():
        return json.loads(installed("python", "-I", Path(__file__).with_name("interface.py")))

    released = interface()
    installed.upgrade()
    present = interface()
    examples = {"osvhpc compose --format qcow2", "osvhpc exec --vm", "vmgr show config", "vsub -vm"}
    assert examples <= set(released["commands"])
    assert set(released["commands"]) - set(present["commands"]) == set()

    assert {"RestClient.start_rank", "RestError.__init__", "apps.wait"} <= released["python"].keys()
    for name, before in released["python"].items():
        now, count = present["python"][name], len(before["parameters"])
        assert (now["async"], now["parameters"][:count]) == (before["async"], before["parameters"])
        assert all("=" in added for added in now["parameters"][count:]), name


def unusual(chosen, defaults):
    """A default may come to be chosen more cleverly. A value that somebody wrote may not."""
    return {
        key: unusual(value, defaults.get(key) or {}) if isinstance(value, dict) else value
        for key, value in chosen.items()
        if value != defaults.get(key)
    }


def test_every_setting_means_what_it_did(installed, tmp_path):
    def in_force(user="", site="", **env):
        (tmp_path / "home/config.yaml").write_text(user)
        (tmp_path / "site.yaml").write_text(site)
        return yaml.safe_load(installed("vmgr", "show", "config", **{"OSVHPC_VM": ""} | env))

    variables = {"OSVHPC_GUEST": "osv", "OSVHPC_ACCEL": "kvm", "OSVHPC_NETWORK": "outbound"}
    cases = [
        {"user": USERS, "site": SITES, "OSVHPC_BOOT_TIMEOUT": "", "OSVHPC_ACCEL": ""},
        {"site": installed("vmgr", "show", "example"), "OSVHPC_BATCH": "torque", **variables},
        *({"OSVHPC_VM": text} for text in VM_LISTS),
    ]
    released, defaults = [in_force(**case) for case in cases], in_force()
    given = yaml.safe_load(USERS + SITES)
    for section in ("vm", "site", "cloud"):
        assert released[0][section].keys() == given[section].keys(), "the case has every key"
    installed.upgrade()
    for case, before in zip(cases, released, strict=True):
        assert holds(now := in_force(**case), unusual(before, defaults)), (now, before)
