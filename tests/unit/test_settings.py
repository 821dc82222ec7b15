"""Settings: their ranks, their spellings, and the site's limits."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.batch import sizing
from osvhpc.core import places
from osvhpc.core.config import limits, settings, values
from osvhpc.core.config.options import SECTIONS, CloudOptions, Settings, SiteOptions, VmOptions
from osvhpc.core.errors import OsvhpcError, UsageError

GIB = 1 << 30


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(tmp_path / "site.yaml"))
    return (tmp_path / "site.yaml").write_text


@pytest.fixture
def user():
    path = Path(places.user_settings())
    path.parent.mkdir(parents=True)
    return path.write_text


def vm(text):
    return settings.load(vm=[text]).vm


def refusal(text=""):
    with pytest.raises(UsageError) as caught:
        vm(text)
    return caught.value.render()


def test_every_reader_has_a_field():
    records = {"": Settings, "vm": VmOptions, "site": SiteOptions, "cloud": CloudOptions}
    for section, record in records.items():
        others = {*SECTIONS, "chunks", "limits", "notices", "asked", "users_defaults"}
        assert set(record._fields) - others == set(SECTIONS[section])


def test_ranks(site, user, monkeypatch):
    site("vm: {ram: 1G, vcpus: 1, vms_per_node: 1, spare_nodes: 1}")
    user("vm: {ram: 2G, vcpus: 2, vms_per_node: 2}")
    monkeypatch.setenv("OSVHPC_VM", "ram=3G,vcpus=3")
    found = vm("ram=4G")
    assert (found.ram, found.vcpus, found.vms_per_node, found.spare_nodes) == (4 * GIB, 3, 2, 1)
    assert settings.of_site().vm.ram == GIB


def test_vtorques_spellings():
    found = vm("IOCM=Enabled,io_min_cores=2,iocm_max=3,Arch=X86_64,hypervisor=skvm,RAM=2048")
    assert (found.iocm, found.iocm_min_cores, found.iocm_max_cores) == (True, 2, 3)
    assert found.ram == 2 * GIB
    assert vm("iocm_min=4").iocm_max_cores == 4


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("vcpu=2", "did you mean vcpus?"),
        ("ram", "KEY=VALUE"),
        ("ram=lots", "512M"),
        ("iocm=1", "vTorque reads 0 as true"),
        ("arch=aarch64", "x86_64"),
        ("iocm_min=3,iocm_max=2", "raise the second"),
        ("bridge=br0", "under `site:`"),
    ],
)
def test_a_mistake_comes_with_its_cure(text, words):
    assert words in refusal(text)


@pytest.mark.parametrize("section", ["site", "limits", "cloud"])
def test_a_user_cannot_speak_for_the_site(user, section):
    user(f"{section}: {{}}")
    assert f"config.yaml:1: only the site may set `{section}`" in refusal()


def test_ranges(site, user):
    site("limits:\n  ram: 512M..2G\n  vcpus: 4\n  checkpoint: 60..\n  vms_per_node: 2")
    assert vm("ram=2G,vcpus=4,checkpoint=60,vms_per_node=numa").ram == 2 * GIB
    assert re.search("ram=3G is past.*\n.*at least 512M and at most 2G", refusal("ram=3G"))
    assert "ram=256M is past" in refusal("ram=256")
    assert "at least 60" in refusal("checkpoint=5")
    assert limits.clamp(settings.load(), "ram", 9 * GIB) == 2 * GIB
    user("vm: {vcpus: 5}")
    assert "at most 4" in refusal()


def test_what_the_planner_chooses_is_within_the_limits(site):
    site("limits: {ram: 2G, vcpus: 3, vms_per_node: 2}")
    node = sizing.Hardware(tuple(range(16)), 64 * GIB, {cpu: cpu // 4 for cpu in range(16)})
    guests = sizing.plan(16, node, settings.load(vm=["vms_per_node=numa"]), ours=True)
    assert [(guest.ram, guest.vcpus) for guest in guests] == [(2 * GIB, 3)] * 2


def test_lists_and_folders(site, tmp_path):
    (tmp_path / "disks").mkdir()
    (tmp_path / "disks/out").symlink_to(tmp_path)
    site("limits:\n  distro: [osv, Debian]\n  disk: disks\n  iocm: no")
    assert vm(f"distro=debian,disk={tmp_path}/disks/a.img").distro == "debian"
    assert "give osv or Debian" in refusal("distro=centos")
    assert "iocm=true is past" in refusal("iocm=yes")
    for path in ("disks2/a", "disks/../a", "disks/out/a"):
        assert "is past" in refusal(f"disk={tmp_path}/{path}")


def test_our_own_default_gives_way_to_a_limit(site):
    site("limits: {unclot_shmem: 64M, orted: guest}")
    assert (vm("").unclot_shmem, vm("").orted) == (64 << 20, "guest")


@pytest.mark.parametrize(
    "line", ["ram: 2G..1G", "ram: much", "vcpu: 2", "distro: beos", "vms_per_node: numa"]
)
def test_a_bad_limit_names_its_line(site, line):
    site(f"limits:\n  {line}")
    assert "site.yaml:2: " in refusal()


def test_a_feature_that_is_off_is_ignored_with_a_notice(site):
    site("site: {features_off: [iocm, vcpu_pinning]}")
    found = settings.load(vm=["iocm=true"])
    assert (found.vm.iocm, found.vm.vcpu_pinning) == (False, "off")
    assert found.notices == ("iocm is off at this site, and is ignored",)
    assert settings.load().notices == ()


def test_users_images(site, tmp_path):
    site("site: {user_images: no}\ncloud: {image_pool: pool}")
    assert vm("img=debian").img == "debian"
    assert vm(f"img={tmp_path}/pool/a.qcow2").img == f"{tmp_path}/pool/a.qcow2"
    assert "vmgr show images" in refusal(f"img={tmp_path}/pool/../mine.qcow2")


def test_excluded_hosts(site):
    site("site: {excluded_hosts: [login*, n7]}")
    options = settings.load().site
    assert not limits.is_excluded(options, "n70")
    for host in ("Login2", "n7.example"):
        with pytest.raises(OsvhpcError, match=host):
            limits.require_host(options, host)


@given(st.text("ab ,=\\'\"[]$é", min_size=1).map(lambda name: f"x{name}x"))
def test_anchored_items_mean_the_same_anywhere(name):
    typed = "ram=1G,disk=" + name.replace(",", "\\,") + ",share=a:/b,vcpu_pinning=yes"
    items = settings.anchored(typed, "-vm", "/here, k=v")
    found = settings.load(vm=[",".join(items)], cwd="/elsewhere").vm
    assert found == settings.load(vm=[typed], cwd="/here, k=v").vm
    assert found.disk == f"/here, k=v/{name}"


@given(st.lists(st.sampled_from([*SECTIONS["vm"], *"=,\\ 1G/\n", "true", ".."])).map("".join))
def test_any_list_is_read_or_refused(text):
    try:
        found = vm(text)
    except UsageError as error:
        found = error.hint
    assert found


@given(st.integers(1, 1 << 40))
def test_sizes_read_back(kibibytes):
    assert values.size(values.size_text(kibibytes << 10)) == kibibytes << 10
