"""Builds a guest's runtime for the host, under AddressSanitizer and UndefinedBehaviorSanitizer.

All of a runtime goes into an archive, and the linker takes from it what a test program needs. A
function that the test program defines replaces the runtime's. So no C file of the runtime is
named here, and its headers are named only in c/runtime.h.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from osvhpc.guests import toolchain

OWN = Path(__file__).parent / "c"
FLAGS = (
    *("-std=gnu11", "-g1", "-pipe", "-pthread", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-ffunction-sections"),
    # Older sanitizers crash at random where the kernel places a PIE with 32 bits of entropy.
    "-fno-pie",
)
# LeakSanitizer needs ptrace, which containers often forbid, so the programs count their own leaks.
# A rank's pointers are checked against the real stack, so variables must stay on it.
ENVIRONMENT = {
    "PATH": os.defpath,
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:handle_abort=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Runtime:
    """The runtime of one kind of guest, compiled into FOLDER."""

    def __init__(self, kind, folder, compiler="gcc", flags=()):
        files = toolchain.files_of(kind)
        self._folder = folder
        headers = toolchain.include_flags(folder)
        self._compile = (compiler, *FLAGS, *flags, *headers, f"-DGUEST_{kind.upper()}")
        self._archive = folder / "runtime.a"
        sources = {
            folder / f"{index}-{path.stem}.o": path
            for index, path in enumerate(files)
            if path.suffix in (".c", ".S")
        }
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda to: _run(*self._compile, "-c", sources[to], "-o", to), sources))
        _run("ar", "rcs", self._archive, *sources)
        # The OSv runtime has its own of these, for programs that OSv's loader runs.
        own = ("exit", "_exit", "__libc_start_main")
        _run("objcopy", *(f"--localize-symbol={name}" for name in own), self._archive)

    def link(self, *sources, wrap=(), flags=()):
        """Links files of c/ with the runtime. Calls to each NAME in WRAP go to __wrap_NAME."""
        program = self._folder / ("+".join(Path(name).stem for name in sources) or "main")
        _run(
            *(*self._compile, "-Wall", "-Wextra", "-no-pie", *flags, "-o", program),
            *(*(OWN / name for name in sources), self._archive),
            *(f"-Wl,--wrap={name}" for name in wrap),
            "-Wl,--gc-sections,--allow-multiple-definition",
            # What remains is OSv's own. A test that reaches any of it crashes, with a backtrace.
            "-Wl,--unresolved-symbols=ignore-in-object-files",
        )
        return program
