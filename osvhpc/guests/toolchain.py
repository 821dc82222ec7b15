"""Compiles the guest runtime with the host's C compiler, once for each version of its source."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from osvhpc.core import cache, places
from osvhpc.core.errors import OsvhpcError

SOURCES = Path(__file__).parent.parent / "runtime"
_FLAGS = ("-std=gnu11", "-O2", "-g1", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-pthread", "-pipe")
_KEPT = 16 << 20
_GUESTS = ("osv", "linux")
_HEADERS_COME_FROM = ("syscall.tbl", "syscalls.py", "wire.py", "debug.py", "header.py")
_built: dict[tuple[str, ...], Path] = {}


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
    return list(map(Path, _names_of(kind)))


def _names_of(kind: str) -> list[str]:
    """Every launch goes through hundreds, and pathlib would take most of that time."""
    parts = ["common", kind] if kind in _GUESTS else [kind]
    found = [
        f"{folder}/{name}"
        for part in parts
        for folder, _, names in os.walk(SOURCES / part)
        for name in names
        if name.endswith((".c", ".h", ".S"))
    ]
    found += [f"{SOURCES}/common/util.c"] if kind == "proxy" else []
    return sorted(found)


def include_flags(folder: Path) -> list[str]:
    """Writes the generated headers in FOLDER, and gives the -iquote flags. Both runtimes' folders
    can be on the path at once, since no header has the same relative path in both."""
    from osvhpc.runtime.abi import header

    for name, text in header.headers().items():
        (folder / name).write_text(text)
    return [f"-iquote{each}" for each in (folder, *(SOURCES / p for p in ("common", *_GUESTS)))]


def compile_with(words: Sequence[str | Path]) -> str:
    """Runs the compiler with our flags, and gives its warnings."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="osvhpc-") as generated:
        # Images hold the runtime, and must not differ by where osvhpc is installed or was started.
        placeless = [f"-ffile-prefix-map={each}=runtime" for each in (SOURCES, generated)]
        result = subprocess.run(
            [find_compiler(), *_FLAGS, *include_flags(Path(generated)), *placeless, *words],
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
    """An agent asks for each launch, and reads the source only the first time."""
    wanted = (places.cache(), kind, *flags)
    if wanted not in _built or not cache.is_intact(_built[wanted]):
        _built[wanted] = _build(kind, flags)
    return _built[wanted]


def _digest(name: str) -> bytes:
    with open(name, "rb", buffering=0) as file:
        return hashlib.sha256(file.read()).digest()


def _build(kind: str, flags: Sequence[str]) -> Path:
    files = _names_of(kind)
    sources = [name for name in files if not name.endswith(".h")]
    shared = [name for name in sorted({*files, *_names_of("common")}) if name.endswith(".h")]
    shared += [f"{SOURCES}/abi/{name}" for name in _HEADERS_COME_FROM]
    digests = {name: _digest(name) for name in (*sources, *shared)}

    def key(own: Iterable[str]) -> object:
        data = b"".join(digests[name] for name in (*own, *shared))
        libc = os.confstr("CS_GNU_LIBC_VERSION")  # nodes that share a cache may differ in it
        return libc, kind, _FLAGS, tuple(flags), hashlib.sha256(data).hexdigest()

    def compile_one(source: str) -> Path:
        def make(output: Path) -> None:
            compile_with([*flags, "-c", source, "-o", output])

        return cache.cached("objects", key([source]), make, _KEPT)

    def link(output: Path) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, sources))
        compile_with([*flags, "-o", output, *objects])

    return cache.cached("runtime", key(sources), link, _KEPT)
