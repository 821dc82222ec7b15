"""Images that the release composed run with the present runtime, and their files stay untouched."""

import hashlib
import json
import os
import re
from pathlib import Path

from tests.release.installation import output_of
from tests.release.test_stores import assert_same_answers
from tests.vm import composing, qemus
from tests.vm.harness import lines

ODD = os.fsdecode(b"a,b=c: \xff")


def test_an_image_under_run(installed, with_osv, tmp_path):
    tool = composing.native("tool", tmp_path / "tool.so")
    app = composing.folder(Path("app"), files={"tool.so": tool})
    image = Path(f"{ODD}.img")
    options = ("--run", "/tool.so say $WHO exit 7", "--env", "WHO=you")
    installed("osvhpc", "compose", app, "-o", image, *options)
    (record,) = assert_same_answers(installed, ["inspect", image])
    assert record["runtime"]["version"] == "0.1.0"
    (plain := Path("plain.img")).symlink_to(image)
    assert composing.boot(plain) == b"you\nosvhpc: exit status 7\n"

    # With its own runtime wiped out, the image can run only on the present one.
    whole, size = image.read_bytes(), record["runtime"]["size"]
    (start,) = [
        match.start()
        for match in re.finditer(b"\x7fELF", whole)
        if hashlib.sha256(whole[match.start() :][:size]).hexdigest() == record["runtime"]["sha256"]
    ]
    image.write_bytes(whole := whole[:start] + bytes(size) + whole[start + size :])
    assert installed("osvhpc", "run", image, status=7) == "you\n"
    assert installed("osvhpc", "run", image, "/tool.so", "say", "more") == "more\n"
    assert image.read_bytes() == whole
    for qemu in (qemus.rhel, qemus.offering_avx512):
        assert installed("osvhpc", "run", image, status=7, OSVHPC_QEMU=qemu(tmp_path)) == "you\n"


def test_an_image_for_ranks(installed, with_osv, programs):
    app = composing.folder(Path("app"), "openmpi", files={"bin/in-image": programs / "ranks"})
    installed("osvhpc", "compose", app, "-o", image := Path("app.qcow2"))
    before = image.stat().st_ctime_ns
    installed.upgrade()
    ranks = installed("osvhpc", "mpirun", "--vm", f"img={image}", "-np", 2, "in-image", "sum")
    assert lines(ranks) == lines(output_of("mpirun", "-np", 2, programs / "ranks", "sum"))
    (job,) = json.loads(installed("osvhpc", "ps", "--all", "--json"))
    assert re.fullmatch(r"OSv .* \(image \w+\)", job["guests"][0]["kind"])
    assert image.stat().st_ctime_ns == before
    # The packages that the release built from recipes serve a new image too.
    installed("osvhpc", "compose", app, "-o", "again.img")
    old, new = (
        json.loads(installed("osvhpc", "inspect", i, "--json")) for i in (image, "again.img")
    )
    assert new["packages"] == old["packages"]
