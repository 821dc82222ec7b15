"""vmgr, and the files for a site that it prints."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from osvhpc.cli.vmgr import vmgr as command
from osvhpc.core.config import settings
from osvhpc.core.config.options import SECTIONS
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.state import saves

BOOTABLE = b"\xeb" + bytes(509) + b"\x55\xaa" + bytes(1 << 16)


def vmgr(*words):
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(path := tmp_path / "site.yaml"))
    path.write_text("cloud: {image_pool: pool}")
    return path


def test_an_images_life(config, tmp_path):
    (image := tmp_path / "debian 12.img").write_bytes(BOOTABLE)
    vmgr("add", image, 'it\'s "new"')
    assert re.fullmatch(r'debian 12.img +1 MiB  it\'s "new"\n', vmgr("show", "images"))
    with pytest.raises(OsvhpcError, match="already has"):
        vmgr("add", image)
    vmgr("update", "debian 12", "older")
    assert "description: older" in vmgr("show", "image", "debian 12")
    image.write_bytes(BOOTABLE * 2)
    vmgr("update", image, "newer")
    assert (tmp_path / "pool" / image.name).read_bytes() == BOOTABLE * 2
    with pytest.raises(OsvhpcError, match="no image named"):
        vmgr("delete", "image", "../site.yaml")
    vmgr("delete", "image", image.name)
    assert list((tmp_path / "pool").iterdir()) == []


def test_only_whole_bootable_images_enter_the_pool(config, tmp_path):
    (base := tmp_path / "base.img").write_bytes(BOOTABLE)
    create = ["qemu-img", "create", "-qfqcow2", "-Fraw", "-b", base, tmp_path / "top.qcow2"]
    subprocess.run(create, check=True)
    for name, reason in (("top.qcow2", "rests on"), ("site.yaml", "not a bootable disk")):
        with pytest.raises(OsvhpcError, match=reason):
            vmgr("add", tmp_path / name)
    assert vmgr("show", "images") == ""


def test_suspended_jobs():
    for job in ("7.head", "8.head", "9.head"):
        guest = {"name": "vn1-1", "files": {"state": {"size": 3 << 20}}}
        saves.commit(job, saves.begin(job), [guest], restartable=True)
    with pytest.raises(OsvhpcError, match="--all"):
        vmgr("delete", "suspended")
    vmgr("delete", "suspended", "8")
    assert re.findall(r"(?m)^(\S+) .* 3 MiB  vn1-1$", vmgr("show", "suspended")) == [
        "7.head",
        "9.head",
    ]
    vmgr("delete", "suspended", "--all")
    assert saves.listed() == []


def test_the_shown_config_reads_back(config):
    more = "  nfs: ['s:/a /b ro']\n  ntp: [a, b]\n  guest_prologue: \"a: 'b' #c\"\n"
    config.write_text(vmgr("show", "example") + more)
    before = settings.load()
    config.write_text(vmgr("show", "config"))
    after = settings.load()
    assert after._replace(limits=()) == before._replace(limits=())
    assert [each[2:] for each in after.limits] == [each[2:] for each in before.limits] != []


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [key for keys in SECTIONS.values() for key in keys if f"`{key}`" not in page] == []


def test_the_module_file_puts_the_shims_first(tmp_path):
    (tmp_path / "osvhpc").write_text(vmgr("show", "modulefile"))
    assert shutil.which("modulecmd"), "install Debian's environment-modules"
    script = 'eval "$(modulecmd sh load osvhpc)"; command -v mpirun qsub osvhpc'
    env = os.environ | {"MODULEPATH": str(tmp_path), "PATH": "/usr/bin:/bin"}
    mpirun, qsub, osvhpc = subprocess.check_output(
        ["bash", "-ec", script], env=env, text=True
    ).split()
    assert Path(mpirun).parent == Path(qsub).parent
    assert Path(mpirun).is_relative_to(os.environ["OSVHPC_HOME"])
    assert os.access(osvhpc, os.X_OK)
