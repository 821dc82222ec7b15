"""Ranks on OSv get every register that the CPU really has, and are not offered any other."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from osvhpc.core import places
from tests.vm import composing, qemus
from tests.vm.harness import OSVHPC, Job, empty, lines, run

AVX, AVX512, KNOWN = 0x4, 0xE0, 0x602FF
emulated = pytest.mark.skipif(
    os.environ.get("OSVHPC_TEST_ACCEL") == "kvm", reason="only an emulator can fake CPUID"
)
NATIVE = """\
#include <stdio.h>
int main(int count, char **words)
{
    float numbers[64], sum = 0;
    for (int i = 0; i < 64; i++)
        numbers[i] = i * count;
    for (int i = 0; i < 64; i++)
        sum += numbers[i];
    return printf("%s\\n", sum ? words[1] : "") < 0;
}
"""
PRINTS_XCR0 = """\
#include <stdio.h>
int main(void)
{
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return printf("%#x\\n", low) < 0;
}
"""


def describe(kind, programs, folder, **env):
    """The components that CPUID offers and that XCR0 enables, and whether AVX-512 is offered."""
    done = run(
        kind.command("exec", programs / "xstate", "describe"), folder, kind.environment(**env)
    )
    assert (done.status, done.stderr) == (0, b"")
    offered, enabled, has_avx512, frame_size_is_given = (int(w, 0) for w in done.stdout.split())
    assert frame_size_is_given
    return offered, enabled, has_avx512


def test_a_rank_has_all_that_cpuid_offers(osv, programs, tmp_path):
    offered, enabled, _ = describe(osv, programs, tmp_path)
    assert enabled == offered & KNOWN
    if os.environ["OSVHPC_ACCEL"] == "tcg":
        assert enabled > 7, "the emulator has components that OSv leaves off"


@pytest.mark.parametrize("vcpus", [1, 2])
def test_registers_survive_faults_signals_and_threads(osv, programs, tmp_path, vcpus):
    words = [programs / "xstate", "survive"]
    bare = run(words, tmp_path)
    assert (bare.status, bare.stdout) == (0, b"kept through 2 signals; frame whole: 1\n")
    assert (
        run(osv.command("exec", *words, vm=f"vcpus={vcpus}"), tmp_path, osv.environment()) == bare
    )


def test_registers_survive_a_save(osv, programs, tmp_path):
    with Job(osv, tmp_path, programs / "xstate", "wait", vm="ram=256M", verb="exec") as job:
        job.await_files("ready")
        records = (json.loads(path.read_text()) for path in Path(places.jobs()).glob("*/job.json"))
        (name,) = [record["id"] for record in records if record["cwd"] == str(tmp_path)]
        for verb in ("suspend", "resume"):
            subprocess.run([*OSVHPC, verb, name], check=True, capture_output=True)
        assert job.finish() == (0, b"kept\n", "")


def test_osvs_own_programs_see_only_what_osv_saves(osv, programs, tmp_path):
    """A program under OSv's loader runs beside a Linux program, which keeps the rest."""
    native = tmp_path / "native.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", native]
    subprocess.run(command, input=PRINTS_XCR0, text=True, check=True)
    files = {"native.so": native, "xstate": programs / "xstate"}
    package = composing.folder(tmp_path / "package", "glibc", files=files)
    line = "/xstate survive; /native.so; /xstate survive"
    image = composing.compose(osv, package, tmp_path / "image.qcow2", "--run", line)
    done = composing.osvhpc(osv, "run", image)
    kept = b"kept through 2 signals; frame whole: 1\n"
    assert (done.returncode, done.stdout) == (0, kept + b"0x7\n" + kept)


@emulated
@pytest.mark.parametrize("hideable", [True, False])
def test_avx512_that_does_not_work_is_hidden(osv, programs, tmp_path, hideable):
    """Open MPI's reductions trust CPUID alone."""
    env = {"OSVHPC_QEMU": qemus.offering_avx512(tmp_path, hideable=hideable)}
    words, folder = ["-np", 2, programs / "reduce"], empty(tmp_path / "work")
    bare = run(["mpirun", *words], folder)
    guest = run(osv.command("mpirun", *words), folder, osv.environment(**env))
    assert (guest.status, lines(guest.stdout), guest.stderr) == (0, lines(bare.stdout), b"")
    _, enabled, has_avx512 = describe(osv, programs, folder, **env)
    assert (enabled & (AVX | AVX512), has_avx512) == (AVX, not hideable)


@emulated
def test_a_program_that_needs_what_is_hidden_is_not_started_on_osv(osv, tmp_path):
    program = tmp_path / "native"
    command = ["cc", "-Ofast", "-march=skylake-avx512", "-mprefer-vector-width=512", "-xc", "-"]
    subprocess.run([*command, "-o", program], input=NATIVE, text=True, check=True)
    env = osv.environment(OSVHPC_QEMU=qemus.offering_avx512(tmp_path))
    reason = b"native needs AVX-512, which does not work in an OSv guest on this CPU"
    refused = run(osv.command("exec", program, "ran"), empty(tmp_path / "work"), env)
    assert (refused.status, refused.stdout, reason in refused.stderr) == (125, b"", True)
    moved = run([*OSVHPC, "exec", program, "ran"], tmp_path / "work", env)
    assert moved.stderr.startswith(b"osvhpc: using a Linux guest: " + reason)
