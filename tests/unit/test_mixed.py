"""`--vm a+b`, from the list to each node's settings."""

import pytest

from osvhpc.core.config import mixed, scope, settings
from osvhpc.core.errors import UsageError
from osvhpc.job.node import placement

G = 1 << 30


def nodes(*lists, count):
    return [each.vm for each in mixed.of_nodes(settings.load(None, lists), count)]


def test_a_part_is_for_its_nodes_and_a_plain_list_for_all():
    found = nodes("vcpus=3,ram=9G", "2:ram=2G,distro=osv+VCPUS=4", "unclot=no", count=3)
    assert [(vm.ram, vm.vcpus) for vm in found] == [(2 * G, 3), (2 * G, 3), (9 * G, 4)]
    assert {(vm.distro, vm.unclot) for vm in found} == {("osv", False)}


@pytest.mark.parametrize("folder", ["/opt/c++", "/a+b=c", "/a+ram=1", "/a+2:"])
def test_a_plus_in_a_path_is_the_paths(folder):
    (item,) = settings.anchored("1:disk=d+2:ram=1G", "-vm", folder)
    assert [vm.disk for vm in nodes(item, count=3)] == [f"{folder}/d"] * 3
    assert settings.load(None, ["share=/opt/c++"]).vm.share == ("/opt/c++",)


def test_the_sites_limits_hold_for_every_part(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("limits: {ram: 2G}")
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(tmp_path / "site.yaml"))
    with pytest.raises(UsageError, match="ram=3G is past the limit"):
        settings.load(None, ["ram=1G+ram=3G"])


def test_what_cannot_act_is_refused():
    chosen = settings.load(None, ["ram=1G+iocm_min_cores=2"])
    with pytest.raises(UsageError, match="only a job with a script"):
        scope.apply(chosen, scope.ONE_SHOT, scope.KINDS, print)
    with pytest.raises(UsageError, match="iocm is off"):
        scope.apply(chosen, scope.JOB, scope.KINDS, print)
    with pytest.raises(UsageError, match="are for 2 nodes, and the job has 3"):
        mixed.of_nodes(chosen, 3)
    with pytest.raises(UsageError, match="otherwise than an earlier list"):
        settings.load(None, ["ram=1G+ram=2G", "vcpus=1+2:vcpus=2"])
    with pytest.raises(UsageError, match="the job's guests are up"):
        scope.require_same(settings.load(None, ["ram=1G+iocm_min_cores=2", "ram=1G"]), chosen)


def test_all_nodes_agree_on_whether_guests_have_names():
    chosen = settings.load(None, ["ram=1G+vms_per_node=2"])
    assert [placement.names_guests(each, 2) for each in mixed.each(chosen)] == [True, True]
