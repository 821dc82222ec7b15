"""qemu-img is the judge of the overlays that we write."""

import random
import subprocess

import pytest

from osvhpc.composer.formats import qcow2


@pytest.mark.parametrize("size", [3 * qcow2.CLUSTER - 512, (1 << 30) + 512])
def test_an_overlay_shows_the_changes_over_the_disk(tmp_path, size):
    start = random.Random(1).randbytes(2 * qcow2.CLUSTER)
    end = size + -size % qcow2.CLUSTER
    changes = {7: b"first", qcow2.CLUSTER - 3: b"across", 20: b"again", end: b"beyond" * 20_000}
    base, expected, overlay = (tmp_path / name for name in ("base", "expected", "overlay"))
    for path, written in ((base, {}), (expected, changes)):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)
            for offset, data in written.items():
                file.seek(offset)
                file.write(data)
    with overlay.open("wb") as out:
        whole = end + 2 * qcow2.CLUSTER
        qcow2.write_overlay(out, whole, changes, lambda at: start[at : at + qcow2.CLUSTER])
    assert overlay.stat().st_size < 16 * qcow2.CLUSTER
    for words in (
        ["check", overlay],
        ["rebase", "-u", "-F", "raw", "-b", base, overlay],
        ["compare", "-F", "raw", overlay, expected],
    ):
        subprocess.run(["qemu-img", *words], check=True, capture_output=True)
