"""Seeded random calls give bare metal's results and bytes, from one process and from two guests."""

import pytest

from tests.vm.harness import empty, run


def assert_as_on_bare_metal(guest, programs, folder, guests, seed, count):
    words = ("-np", guests, programs / "random_calls", seed, count)
    bare = run(["mpirun", *words], empty(folder))
    command = guest.command("mpirun", *words, vm=f"ram=384M,vms_per_node={guests}")
    got = run(command, empty(folder), guest.environment())
    assert (bare.status, got.status) == (0, 0), got.stderr
    wanted, results = (
        [line for rank in range(guests) for line in each.files[f"results.{rank}"][1].splitlines()]
        for each in (bare, got)
    )
    assert len(wanted) == count
    differences = [
        each for each in enumerate(zip(wanted, results, strict=True)) if len({*each[1]}) > 1
    ]
    assert differences[:5] == []
    assert got.files == bare.files


@pytest.mark.parametrize("guests", [1, 2])
def test_a_few(quick_guest, programs, tmp_path, guests):
    assert_as_on_bare_metal(quick_guest, programs, tmp_path / "work", guests, 1, 1500)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 12))
@pytest.mark.parametrize("guests", [1, 2])
def test_many(quick_guest, programs, tmp_path, guests, seed):
    """In all, a million calls on OSv and the built-in guest."""
    assert_as_on_bare_metal(quick_guest, programs, tmp_path / "work", guests, seed, 25_000)
