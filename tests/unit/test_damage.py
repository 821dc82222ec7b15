"""Damage heals or is named, and a guest that was booted on a guess is used only if it is right."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from osvhpc.composer.image import contents
from osvhpc.core import cache, places
from osvhpc.core.config import settings
from osvhpc.core.config.options import Limit, Settings, VmOptions
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import UsageError
from osvhpc.core.records import DamagedError
from osvhpc.job.agent import preboot
from osvhpc.job.node import provision
from osvhpc.packages.kernels import linux_kernels, osv_kernels
from osvhpc.packages.mpm import digests, versions
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.store import package_store
from osvhpc.vm import spec
from osvhpc.vm.process import Process

LARGE = 1 << 20


def zero(path):
    path.chmod(0o644)
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut(path):
    path.chmod(0o644)
    os.truncate(path, path.stat().st_size // 2)


def spoil_seal(path):
    zero(path.parent / ".seals" / path.name)


@pytest.mark.parametrize("size", [100, LARGE])
@pytest.mark.parametrize("damage", [zero, cut, spoil_seal, Path.unlink])
def test_a_damaged_cache_entry_is_made_again(size, damage):
    made = []

    def get():
        return cache.cached("a", 1, lambda path: made.append(path.write_bytes(b"x" * size)))

    damage(get())
    assert [get().read_bytes(), get().read_bytes(), len(made)] == [b"x" * size, b"x" * size, 2]


def test_a_large_entry_is_read_only_after_a_change(monkeypatch):
    path, reads, crc32 = (
        cache.cached("a", 1, lambda p: p.write_bytes(b"x" * LARGE)),
        [],
        cache.zlib.crc32,
    )
    monkeypatch.setattr(
        cache.zlib, "crc32", lambda data, sofar: reads.append(len(data)) or crc32(data, sofar)
    )
    assert (cache.is_intact(path), sum(reads)) == (True, 0)
    path.touch()
    assert (cache.is_intact(path), cache.is_intact(path), sum(reads)) == (True, True, LARGE)


def test_a_use_keeps_an_entry_from_being_pruned():
    used, unused = (cache.cached("a", key, lambda p: p.write_text("x")) for key in (1, 2))
    for seal in (used.parent / ".seals").iterdir():
        os.utime(seal, (0, 0))
    assert cache.is_intact(used)
    cache.prune(used.parent, 0)
    assert (unused.exists(), os.listdir(used.parent / ".seals")) == (False, [used.name])


@pytest.mark.parametrize("name", ["loader.elf", "loader.img", "bootstrap/libz.so"])
def test_a_damaged_osv_kernel_is_named(name):
    with osv_kernels.staging() as scratch:
        (scratch / "new/bootstrap").mkdir(parents=True)
        for each in {name, "loader.elf"}:
            (scratch / "new" / each).write_text("x" * 100)
        digest = digests.digest(scratch / "new/loader.elf")
        kernel = osv_kernels.commit(scratch / "new", "mine", "v1", digest)
    assert osv_kernels.choose("mine") == kernel
    zero(kernel.folder / name)
    with pytest.raises(DamagedError, match=f"{kernel.folder} is damaged .{name} has changed"):
        osv_kernels.choose(None)


def test_a_damaged_linux_kernel_is_named():
    (root := linux_kernels.store_folder() / "6.1").joinpath("boot").mkdir(parents=True)
    (root / "boot/vmlinuz-6.1").write_text("x" * 100)
    (root / "linux.json").write_text(json.dumps({"format": 1}))
    (kernel,) = linux_kernels.stored()
    zero(kernel.image)
    with pytest.raises(DamagedError, match=r"boot/vmlinuz-6\.1 has changed"):
        linux_kernels.stored()


def relink(path):
    path.unlink()
    path.symlink_to("elsewhere")


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("package.mpm", zero, "has changed"),
        ("files/data", zero, "has changed"),
        ("files/data", cut, "has changed"),
        ("files/data", relink, "has changed"),
        ("files/link", relink, "has changed"),
        ("files/data", Path.unlink, "is missing"),
        ("files/other", Path.touch, "was added"),
    ],
)
def test_a_damaged_package_is_named(cli, tmp_path, name, damage, words):
    cli("package", "init", tmp_path / "app")
    (tmp_path / "app/data").write_text("x" * 100)
    (tmp_path / "app/link").symlink_to("data")
    cli("package", "import", tmp_path / "app")
    (stored,) = package_store.builds("app")
    (stored.root / "data").touch()
    assert "/data" in contents.of_packages(["app"], silent).tree
    damage(stored.folder / name)
    with pytest.raises(DamagedError, match=f"{stored.folder} is damaged .{name} {words}"):
        contents.of_packages(["app"], silent)
    with pytest.raises(DamagedError):
        cli("package", "publish", "app", "--to", tmp_path / "repository")


def test_a_cut_package_is_named_to_whoever_wants_its_command(cli, tmp_path):
    cli("package", "init", tmp_path / "app")
    (tmp_path / "app/solve").touch()
    with (tmp_path / "app/meta/package.yaml").open("a") as manifest:
        manifest.write("provides: {solve: /solve}\n")
    cli("package", "import", tmp_path / "app")
    cut(package_store.providers("solve")[0].archive)
    assert package_store.providers("other") == []
    with pytest.raises(DamagedError, match="packages/app/"):
        package_store.providers("solve")


@pytest.mark.parametrize("words", ["exec true", "mpirun true", "job run true", "check /bin/true"])
def test_a_deleted_working_folder_is_named(tmp_path, words):
    (folder := tmp_path.resolve() / "gone").mkdir()
    script = f'rmdir "$PWD"; exec "$0" -I -m osvhpc {words}'
    done = subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, f"folder {folder} has been deleted" in done.stderr) == (125, True), (
        done.stderr
    )


def test_long_runs_of_one_character_are_refused(tmp_path, monkeypatch):
    """Each of these took a regular expression minutes."""
    with pytest.raises(UsageError, match="more than 2000 characters"):
        versions.requirement("lib" + " " * 500_000 + "<")
    with pytest.raises(UsageError, match="ram cannot be"):
        settings.load(vm=["ram=1G" + "," * 500_000 + "x"])
    (tmp_path / "site.yaml").write_text(f"cloud: {{nfs: '{'a:/' * 100_000}'}}")
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(tmp_path / "site.yaml"))
    with pytest.raises(UsageError, match="nfs cannot be"):
        settings.load()


def machine(ram, **more):
    return spec.MachineSpec("/bin/true", "tcg", 1, ram * MIB, 2, **more)


@pytest.mark.parametrize(
    ("booted", "chosen", "suits"),
    [
        (machine(8000), Settings(), True),
        (machine(7900), Settings(), True),
        (machine(8100), Settings(), True),
        (machine(256), Settings(), False),
        (machine(7000), Settings(), False),
        (machine(8300), Settings(), False),
        (machine(8000, io_threads=1), Settings(), False),
        (machine(7900), Settings(vm=VmOptions(ram=8000 * MIB)), False),
        (machine(7900), Settings(limits=(Limit("ram", "", most=8000 * MIB),)), False),
        (machine(8100), Settings(limits=(Limit("ram", "", most=8050 * MIB),)), False),
    ],
)
def test_a_guess_must_be_what_the_job_would_get(booted, chosen, suits):
    assert provision.suits(booted, machine(8000), chosen) == suits


def test_a_guess_does_not_outlast_a_config_file():
    (path := Path(places.user_settings())).parent.mkdir()
    path.write_text("vm: {ram: 7900M}")
    before = preboot.Preboot("command", 0)._note
    assert preboot.Preboot("command", 0)._note == before
    path.unlink()
    assert preboot.Preboot("command", 0)._note != before


def test_a_guess_that_opened_a_damaged_disk_is_not_used(tmp_path):
    (qemu := tmp_path / "qemu").write_text("#!/bin/sh\nexec sleep 60\n")
    qemu.chmod(0o755)

    def disk():
        return cache.cached("a", 1, lambda path: path.write_text("x" * 100))

    cut(path := disk())
    guess = Process(machine(64, disks=(spec.Disk(path),))._replace(qemu=str(qemu)), tmp_path / "vm")
    try:
        assert guess.is_current()
        disk()
        assert not guess.is_current()
    finally:
        guess.kill()


def test_the_bounce_buffer_keeps_its_stored_key():
    stored = spec.to_json(machine(64, bounce_buffer=7))
    assert (stored["window"], spec.from_json(stored).bounce_buffer) == (7, 7)
