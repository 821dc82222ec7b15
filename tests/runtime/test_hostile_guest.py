"""The fuzzer in hostile/ plays the guest to the sanitized, sandboxed proxy."""

import os

import pytest

from tests.runtime import test_confinement
from tests.runtime.hostile import jail
from tests.runtime.test_fuzz import LONG_SECONDS

pytestmark = test_confinement.pytestmark
FIRST_SEED = int(os.environ.get("OSVHPC_TEST_FUZZ_SEED", "1000"))


@pytest.fixture(scope="module")
def proxies(runtime):
    built = runtime("proxy")
    unconfined = built.link("unconfined.c", wrap=["kernel_syscall"])
    return {"confined": built.link(), "unconfined": unconfined}


def test_a_hostile_guest_reaches_nothing(proxies):
    report = jail.run(proxies, 0, 12, 0)
    assert report["findings"] == []
    assert len(report["granted"]) > 100, "the calls hardly get past the first checks"


def test_the_fuzzer_notices_a_sandbox_that_gives_too_much(proxies):
    findings = "\n".join(jail.run(proxies, 0, 6, 0, 1)["findings"])
    for harm in ("a secret was told", "has changed", "a file was opened", "a server was reached"):
        assert harm in findings


@pytest.mark.long
@pytest.mark.timeout(600 + LONG_SECONDS)
def test_nor_does_one_that_keeps_trying(proxies):
    report = jail.run(proxies, FIRST_SEED, 1, LONG_SECONDS)
    print(report | {"granted": sum(report["granted"].values())})
    assert report["findings"] == []
