"""A cloud guest that cannot be had gives an error with its cause, and no rank starts."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.guests import IMAGE
from tests.vm.harness import OSVHPC, empty, run

ROOT_START = 64 << 20
CLOUD_INIT = "/usr/lib/python3/dist-packages/cloudinit/cmd/main.py"


def error_with(folder, image, vm="vcpus=1", status=125):
    command = [*OSVHPC, "exec", "--vm", f"img={image},{vm}", "echo", "started"]
    result = run(command, empty(folder / "work"))
    assert (result.status, result.stdout) == (status, b"")
    assert b"Traceback" not in result.stderr
    return result.stderr.decode()


def console_of(error):
    return Path(re.search("the console log is (.*)", error)[1]).read_text()


def overlay_with(folder, *writes):
    image = folder / "changed.qcow2"
    create = ["qemu-img", "create", "-qf", "qcow2", "-b", IMAGE.resolve(), "-F", "qcow2", image]
    subprocess.run(create, check=True)
    for each in writes:
        subprocess.run(["qemu-io", "-c", f"write -q {each}", image], check=True)
    return image


def test_a_missing_image(tmp_path):
    assert "absent.qcow2 does not exist" in error_with(tmp_path, tmp_path / "absent.qcow2")


def test_a_cut_off_image(cloud, tmp_path):
    with IMAGE.open("rb") as whole:
        (tmp_path / "part.qcow2").write_bytes(whole.read(20 << 20))
    assert "part.qcow2 is cut off" in error_with(tmp_path, tmp_path / "part.qcow2")


def test_an_image_with_no_x86_boot_code(cloud, tmp_path):
    assert "another architecture" in error_with(tmp_path, overlay_with(tmp_path, "-P 0 0 440"))


def test_an_image_whose_boot_loader_is_gone(cloud, tmp_path):
    error = error_with(tmp_path, overlay_with(tmp_path, "-z 1M 64k"))
    assert "failed at boot" in error
    assert "Missing operating system" in console_of(error)


def test_an_image_without_cloud_init(cloud, tmp_path):
    image = tmp_path / "plain.raw"
    subprocess.run(["qemu-img", "convert", IMAGE, image], check=True)
    remove = ["debugfs", "-w", "-R", f"rm {CLOUD_INIT}", f"{image}?offset={ROOT_START}"]
    subprocess.run(remove, check=True, capture_output=True)
    error = error_with(tmp_path, image)
    image.unlink()
    assert "it has no cloud-init" in error
    assert "login:" in console_of(error)


@pytest.mark.parametrize(
    ("vm", "words"),
    [
        ("metadata=../meta.yaml", "the site does not allow the key 'users'"),
        ("disk=../absent", "is not a file that you can write"),
        ("vm_prologue=../meta.yaml", "is not an executable file"),
        ("share=/usr", "would hide the image's own system"),
    ],
)
def test_options_that_are_refused(cloud, tmp_path, vm, words):
    (tmp_path / "meta.yaml").write_text("runcmd: [date]\nusers: [mallory]\n")
    assert words in error_with(tmp_path, IMAGE, vm, status=2)
