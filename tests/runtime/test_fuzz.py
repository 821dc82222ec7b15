"""Spoiled input for every parser that is written in C. The checks are in c/fuzz_*.c."""

import functools
import os
import random
import re
import subprocess

import pytest

from tests.runtime import build
from tests.runtime.targets import TARGETS, spoiled

LONG_SECONDS = int(os.environ.get("OSVHPC_TEST_FUZZ_SECONDS", "40"))


@pytest.mark.parametrize("name", TARGETS)
def test_spoiled_input_is_read_or_refused(parse, name):
    inputs = spoiled(random.Random(name), TARGETS[name].samples(), 1500 if name == "iso" else 4000)
    assert len(set(parse(name, *inputs))) > 20, "the inputs hardly reach the parser"


@pytest.fixture(scope="module")
def traced_runtime(tmp_path_factory):
    # clang, unlike gcc, takes NULL + 0 for a fault, which an empty list of regions comes to.
    flags = ("-O1", "-fsanitize=fuzzer-no-link", "-fno-sanitize=pointer-overflow")
    return functools.cache(
        lambda kind: build.Runtime(kind, tmp_path_factory.mktemp(kind), "clang", flags)
    )


@pytest.mark.long
@pytest.mark.timeout(600 + LONG_SECONDS)
@pytest.mark.parametrize("name", TARGETS)
def test_libfuzzer_finds_nothing(traced_runtime, name, tmp_path):
    target = TARGETS[name]
    program = target.link(traced_runtime(target.guest), "-fsanitize=fuzzer", "-DLIBFUZZER")
    (corpus := tmp_path / "corpus").mkdir()
    for index, sample in enumerate(target.samples()):
        (corpus / str(index)).write_bytes(sample)
    command = [program, corpus, f"-max_total_time={LONG_SECONDS}", "-timeout=30"]
    done = subprocess.run(
        command, cwd=tmp_path, env=build.ENVIRONMENT, capture_output=True, errors="replace"
    )
    assert done.returncode == 0, f"the input is kept in {tmp_path}\n{done.stderr[-5000:]}"
    first, last = map(int, re.findall(r"(?:INITED|DONE) +cov: \d+ ft: (\d+)", done.stderr))
    print(*done.stderr.splitlines()[-2:], sep="\n")
    assert last > first, "the fuzzer has found no path that the samples do not take"
