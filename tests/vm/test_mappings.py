"""Mapped files on OSv, against bare metal."""

import os
import shutil
import signal

import pytest

from tests.vm.harness import Job, empty, run, wait_until


def assert_as_on_bare_metal(osv, folder, *words, vm=""):
    wanted = run(words, empty(folder))
    assert wanted.status == 0, wanted.stdout[-200:]
    got = run(osv.command("exec", *words, vm=vm), empty(folder), osv.environment())
    assert got.status == 0, (got.stdout[-200:], got.stderr)
    assert got.stdout.splitlines() == wanted.stdout.splitlines()
    assert got.files == wanted.files


def test_a_mapping_agrees_with_every_call(osv, programs, tmp_path):
    cases = ["descriptors", "past-end", "holes", "numbers", 300_000]
    assert_as_on_bare_metal(osv, tmp_path / "work", programs / "mappings", *cases)


def test_many_mappings_fit_in_a_small_guest(osv, programs, tmp_path):
    assert_as_on_bare_metal(osv, tmp_path / "work", programs / "mappings", "many", vm="ram=256M")


@pytest.mark.long
def test_a_file_may_be_larger_than_the_guest(osv, programs, tmp_path):
    words = (programs / "mappings", "large", 400)
    assert_as_on_bare_metal(osv, tmp_path / "work", *words, vm="ram=256M")


@pytest.mark.parametrize("guests", [pytest.param(1, marks=pytest.mark.long), 2])
def test_two_writers_keep_each_others_bytes(osv, programs, tmp_path, guests):
    words = ("-np", 2, programs / "mappings", "two-writers", 1000)
    wanted = run(["mpirun", *words], empty(tmp_path / "work"))
    command = osv.command("mpirun", *words, vm=f"ram=512M,vms_per_node={guests}")
    got = run(command, empty(tmp_path / "work"), osv.environment())
    assert (got.status, got.stdout) == (wanted.status, wanted.stdout) == (0, b""), got.stderr
    assert got.files == wanted.files


def test_stores_reach_the_host_unasked_and_spare_its_bytes(osv, programs, tmp_path):
    with Job(osv, tmp_path / "work", programs / "mappings", "unasked", verb="exec") as job:
        file = job.folder / "unasked"
        job.await_files("unasked")
        wait_until(lambda: file.read_bytes() == b"A\0\0\0")
        with file.open("r+b") as opened:
            os.pwrite(opened.fileno(), b"B", 1)
        (job.folder / "again").touch()
        wait_until(lambda: b"C" in file.read_bytes())
        assert file.read_bytes() == b"ABC\0"
        assert job.finish()[0] == 0


def test_a_store_that_does_not_fit_on_the_disk_is_a_bus_error(osv, programs, tmp_path):
    folder = empty(tmp_path / "work")
    small = empty(tmp_path / "small")
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && "$@"', small]
    if not shutil.which("unshare") or run([*mounted, "true"], folder).status:
        pytest.skip("no user namespace in which to mount a small file system")
    words = (programs / "mappings", "fill", small / "file")
    assert run([*mounted, *words], folder).status == 128 + signal.SIGBUS
    got = run([*mounted, *osv.command("exec", *words)], folder, osv.environment())
    assert got.status == 128 + signal.SIGBUS
    assert f"cannot store the changes to the mapped file {small}/file" in got.stderr.decode()
