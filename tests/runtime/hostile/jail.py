"""Starts the fuzzer as an ordinary user, in its own network, pid, IPC and mount namespaces. It has
the system's software and the source, read-only, and a scratch folder in memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from osvhpc.core import tools

SCRATCH = Path("/fuzz")
PROGRAMS = Path("/programs")
_SOURCE = Path(__file__).parents[3]
_SOFTWARE = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_NOBODY = 65534


def run(programs, *arguments):
    """PROGRAMS appear in that folder under their names. Gives what the fuzzer reports."""
    words = [tools.find("bwrap", "bubblewrap"), "--unshare-net", "--unshare-pid", "--unshare-ipc"]
    words += ["--as-pid-1", "--die-with-parent", "--new-session"]
    seen = {path: path for path in (*_SOFTWARE, sys.base_prefix, sys.prefix, _SOURCE)}
    for path, source in (seen | {PROGRAMS / name: programs[name] for name in programs}).items():
        words += ["--dir", os.path.dirname(path), "--ro-bind-try", source, path]
    words += ["--perms", "0777", "--size", str(256 << 20), "--tmpfs", SCRATCH, "--chdir", _SOURCE]
    words += ["--proc", "/proc", "--remount-ro", "/proc", "--remount-ro", "/"]
    if not os.getuid():
        words += ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
        words += ["--pdeathsig=keep"]
    words += [sys.executable, "-m", "tests.runtime.hostile.session", *map(str, arguments)]
    env = {"PATH": os.defpath, "HOME": str(SCRATCH)}
    done = subprocess.run(words, env=env, input="", capture_output=True, text=True)
    if done.stderr.startswith("bwrap:") and "namespace" in done.stderr:
        pytest.skip(f"the fuzzer runs only in namespaces of its own: {done.stderr}")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def require_inside():
    assert os.getpid() == 1, "only run() may start the fuzzer"
    assert os.getuid() != 0
    assert os.statvfs("/").f_flag & os.statvfs(_SOURCE).f_flag & os.ST_RDONLY
