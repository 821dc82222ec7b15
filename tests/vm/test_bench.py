"""The benchmarks and the doctor run and report. How fast anything is, no test says."""

import json
import os
import subprocess
from xml.etree import ElementTree

from osvhpc.bench import selftest
from osvhpc.core import places
from tests.guests import OSV_KINDS
from tests.vm.harness import OSVHPC, run


def test_bench_gives_medians_ratios_and_a_chart(tmp_path):
    result = run([*OSVHPC, "bench", "launch", "--runs", 1, "--json", "--chart", "c.svg"], tmp_path)
    assert result.status == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["kvm"] == (os.environ["OSVHPC_ACCEL"] == "kvm")
    times = [each for each in report["figures"] if each["unit"] == "s"]
    assert (times[0]["subject"], times[-1]["subject"]) == ("bare metal", "built-in Linux")
    assert times[-1]["ratio"] == times[-1]["median"] / times[0]["median"]
    bars = ElementTree.parse(tmp_path / "c.svg").findall("{*}rect[@x]")
    assert len(bars) == len(report["figures"]) == 2 * len(times)
    assert list(result.files) == ["c.svg"]


def test_doctor_boots_a_guest(tmp_path):
    result = run([*OSVHPC, "doctor", "--json"], tmp_path)
    findings = json.loads(result.stdout)
    assert {tuple(finding) for finding in findings} == {("part", "state", "detail", "cure")}
    details = {finding["part"]: finding["detail"] for finding in findings}
    assert (result.status, list(details)[-2:]) == (0, ["OSv guest", "Linux guest"])
    how = {"kvm": "KVM", "tcg": "emulation"}[os.environ["OSVHPC_ACCEL"]]
    for guest in ("Linux guest", "OSv guest") if OSV_KINDS[0].flags else ("Linux guest",):
        assert f"ran a two-rank MPI job under {how}" in details[guest]
    assert os.confstr("CS_GNU_LIBC_VERSION") in details["system"]
    assert os.uname().release in details["system"]
    assert "bits physical" in details["address bits"]
    assert "PVH" in details["QEMU features"]


def test_doctor_names_what_is_missing_and_the_cure(tmp_path, monkeypatch):
    monkeypatch.setenv("OSVHPC_QEMU", "no-such-qemu")
    result = run([*OSVHPC, "doctor"], tmp_path)
    assert result.status == 1
    assert b"QEMU was not found as no-such-qemu" in result.stdout
    assert b"qemu-system-x86 (Debian, Ubuntu) or qemu-kvm (RHEL" in result.stdout
    assert b"~/config.yaml" in result.stdout
    assert os.environb[b"HOME"] not in result.stdout


def test_a_rank_outside_its_guest_is_told_from_one_inside(tmp_path):
    subprocess.run(["cc", *selftest.compile_arguments(tmp_path / "test", mpi=False)], check=True)
    output = run(["./test"], tmp_path).stdout.decode()
    (place,) = selftest.places_of_ranks(output, selftest.boot_id())
    assert place.system == "host"


def test_the_self_test_does_without_an_mpicc_that_works(tmp_path):
    (tmp_path / "mpicc").symlink_to("/bin/false")
    os.makedirs(places.cache(), exist_ok=True)
    said = selftest.run("linux", os.environ["OSVHPC_ACCEL"], str(tmp_path / "mpirun"))
    assert said.startswith("ran a program without MPI")
