"""The benchmarks and the doctor run and report. How fast anything is, no test says."""

import json
import os
from xml.etree import ElementTree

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
    states = {finding["part"]: finding["state"] for finding in json.loads(result.stdout)}
    assert (result.status, states["Linux guest"]) == (0, "ok")


def test_doctor_names_what_is_missing_and_the_cure(tmp_path, monkeypatch):
    monkeypatch.setenv("OSVHPC_QEMU", "no-such-qemu")
    result = run([*OSVHPC, "doctor"], tmp_path)
    assert result.status == 1
    assert b"QEMU was not found as no-such-qemu" in result.stdout
    assert b"qemu-system-x86" in result.stdout
