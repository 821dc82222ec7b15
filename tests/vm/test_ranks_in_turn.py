"""Neither a persistent guest nor its agent keeps anything of the ranks that have ended."""

import pytest

from tests.guests import BUILTIN
from tests.vm.harness import PATIENCE, run
from tests.vm.test_jobs import boots

RANKS, AT_ONCE, ROUNDS = 10_000, 10, 10
# Bytes for each rank. Caches take a while to settle, and Python collects its garbage in bursts.
MOST_IN_GUEST, MOST_IN_AGENT = 128, 1024

# Each of these prints a process's descriptors, threads and KiB.
HELD = """set -- fd/*; descriptors=$#; set -- task/*
    while read -r name kib _; do [ $name != RssAnon: ] || echo $descriptors $# $kib; done <status
"""
BY_LINUX_RUNTIME = "cd /proc/$PPID\n" + HELD
BY_AGENT = """for process in /proc/[0-9]*; do
    read -r name <$process/comm && [ "$name" = osvhpc-agent ] &&
        grep -qszxF "MARK=$MARK" $process/environ && cd $process && break
done 2>/dev/null
"""
BY_OSV = """while read -r name kib _; do
    case $name in MemTotal:) total=$kib;; MemFree:) echo 0 0 $((total - kib));; esac
done </proc/meminfo
"""


@pytest.mark.long
@pytest.mark.timeout(0)
def test_nothing_leaks(quick_guest, tmp_path):
    (tmp_path / "guest").write_text(BY_LINUX_RUNTIME if quick_guest == BUILTIN else BY_OSV)
    (tmp_path / "agent").write_text(BY_AGENT + HELD)
    script = f"""for round in $(seq {ROUNDS}); do
        for turn in $(seq {RANKS // AT_ONCE // ROUNDS}); do mpirun -np {AT_ONCE} true; done
        mpirun -np 1 sh guest; sh agent
    done"""
    command = quick_guest.command("job run", "sh", "-ec", script, vm="ram=512M")
    env = quick_guest.environment(MARK=str(tmp_path))
    done = run(command, tmp_path, env, timeout=PATIENCE + RANKS)
    rows = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert (done.status, len(rows), len(boots(tmp_path))) == (0, 2 * ROUNDS, 1), done.stderr
    for each, most in ((rows[::2], MOST_IN_GUEST), (rows[1::2], MOST_IN_AGENT)):
        early, late = each[2:5], each[-3:]
        descriptors, threads, kib = (
            min(row[column] for row in late) - min(row[column] for row in early)
            for column in range(3)
        )
        assert descriptors <= 0
        assert threads <= 0
        assert kib * 1024 < most * RANKS / 2  # half of the ranks ran in between
