"""Compiles the guest runtime with the host's C compiler, once for each version of its source."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from osvhpc.core import cache
from osvhpc.core.errors import OsvhpcError

SOURCES = Path(__file__).parent.parent / "runtime"
_FLAGS = ("-std=gnu11", "-O2", "-g1", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-pthread", "-pipe")
_KEPT = 16 << 20
# Images hold the runtime, and must not differ by where osvhpc is installed or was started.
_PLACELESS = (f"-ffile-prefix-map={SOURCES}=runtime",)


def find_compiler() -> str:
    """The system's own comes first: a module's or conda's may link to libraries of its own."""
    found = shutil.which("cc", path=os.defpath) or shutil.which("cc") or shutil.which("gcc")
    if not found:
        raise OsvhpcError(
            "no C compiler was found to build the guest runtime with",
            "install gcc, or run `osvhpc doctor` once on a node that has it and shares your home",
        )
    return found


def files_of(kind: str) -> list[Path]:
    parts = [kind] if kind in ("host", "boot") else ["common", kind]
    return sorted(path for part in parts for path in (SOURCES / part).glob("*.[chS]"))


def compile_with(words: Sequence[str | Path]) -> str:
    """Runs the compiler with our flags, and gives its warnings."""
    result = subprocess.run(
        [find_compiler(), *_FLAGS, f"-I{SOURCES / 'common'}", *_PLACELESS, *words],
        cwd="/",
        capture_output=True,
        text=True,
        errors="replace",
        env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
    )
    if result.returncode:
        raise OsvhpcError(
            f"the guest runtime does not compile:\n{result.stderr[-2000:].rstrip()}",
            "install gcc and the C library's headers (libc6-dev; RHEL: glibc-devel)",
        )
    return result.stderr


def build(kind: str, flags: Sequence[str]) -> Path:
    texts = {path: path.read_bytes() for path in files_of(kind)}

    def key(chosen: Callable[[Path], bool]) -> object:
        data = b"\0".join(text for path, text in texts.items() if chosen(path))
        # Nodes that share a cache may run different distributions.
        return (
            os.confstr("CS_GNU_LIBC_VERSION"),
            kind,
            _FLAGS,
            tuple(flags),
            hashlib.sha256(data).hexdigest(),
        )

    def compile_one(source: Path) -> Path:
        def make(output: Path) -> None:
            compile_with([*flags, "-c", source, "-o", output])

        its_key = key(lambda path: path == source or path.suffix == ".h")
        return cache.cached("objects", its_key, make, _KEPT)

    def link(output: Path) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, (path for path in texts if path.suffix != ".h")))
        compile_with([*flags, "-o", output, *objects])

    return cache.cached("runtime", key(lambda _: True), link, _KEPT)
