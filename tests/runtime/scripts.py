"""Scripts of system calls, which run alike on Linux and on the OSv runtime built for the host.

A script is a list of steps, and running it gives a line for each. A call's line has its result,
which is a negative errno on failure, and then each buffer as the call left it. The handlers that
ran come first, in braces.

An argument is a number, a list of 64-bit words (a buffer), or one of the names "pid", "handler",
"restorer" and "mark", to which "+N" may be added. In a buffer, a word given as a name shows as 0,
and so does HIDDEN, which is for results that differ between two runs.
"""

import functools
import re
import struct
import subprocess
import tempfile

from tests.runtime.build import ENVIRONMENT

PAGE = 4096
ARENA = 0x380000000000  # free in a host process, and within a rank's address space
HIDDEN = "_"
BAD_ADDRESS = 8


@functools.cache
def _numbers():
    command = ["gcc", "-E", "-dM", "-include", "asm/unistd.h", "-xc", "/dev/null"]
    return dict(re.findall(r"__NR_(\w+) (\d+)", subprocess.check_output(command, text=True)))


def _text(argument):
    if isinstance(argument, list):
        return f"[{','.join(map(_text, argument))}]"
    return argument if isinstance(argument, str) else str(int(argument))


def _step(*words):
    return " ".join(map(_text, words))


def call(name, *arguments):
    return _step(name, *arguments)


def marked(step):
    """The call's result is an address, and becomes "mark"."""
    return f"mark {step}"


def interrupted(number, step):
    """Once the call sleeps, this signal comes from outside."""
    return _step("interrupted", number, step)


def in_handler(step):
    """The next handler that runs takes this step."""
    return f"in-handler {step}"


def thread(index):
    """Goes on in the thread with the id "pid+INDEX". Not on Linux."""
    return _step("thread", index)


def store(address, value):
    return _step("store", address, value)


def pages(address, count):
    """Shows for each page "-", or "r" or "w" and its first word."""
    return _step("pages", address, count)


def _sort_events(line):
    """epoll_wait promises no order. Gives its events as pairs of data and flags."""
    found = re.fullmatch(r"(\d+) \[([\d,]+)\]", line)
    if not found:
        return line
    data = b"".join(struct.pack("<Q", int(word)) for word in found[2].split(","))
    events = struct.iter_unpack("<IQ", data[: 12 * int(found[1])])
    return str(sorted((value, flags) for flags, value in events))


def run(program, script):
    text = "".join(f"{step}\n" for step in script)
    text = re.sub(r"[a-z]\w+", lambda word: _numbers().get(word[0], word[0]), text)
    # Files, unlike pipes, never make the program sleep, which `interrupted` would mistake.
    with tempfile.TemporaryFile("w+") as steps, tempfile.TemporaryFile("w+") as output:
        steps.write(text)
        steps.seek(0)
        done = subprocess.run(
            program, stdin=steps, stdout=output, stderr=subprocess.PIPE, env=ENVIRONMENT, timeout=10
        )
        output.seek(0)
        printed = output.read() + (f"killed by {-done.returncode}" if done.returncode < 0 else "")
    lines = [line.strip() for line in printed.splitlines()]
    problem = done.stderr.decode(errors="replace")
    assert (max(done.returncode, 0), problem) == (0, ""), (
        f"{script[: len(lines) + 1][-8:]}\n{problem}"
    )
    return [
        _sort_events(line) if step.startswith("epoll_wait") else line
        for step, line in zip(script, lines, strict=False)
    ]


def compare(on_linux, on_runtime, script):
    """Requires the same lines from both, and gives them."""
    expected, got = run(on_linux, script), run(on_runtime, script)
    for index, (theirs, ours) in enumerate(zip(expected, got, strict=False)):
        before = "\n".join(f"{script[i]} -> {expected[i]}" for i in range(index)[-12:])
        assert ours == theirs, f"{before}\n{script[index]} -> {theirs} on Linux, but {ours}"
    assert len(got) == len(expected)
    return got
