"""The OSv runtime's signal masks, queues, delivery and frames, with Linux as the oracle."""

import random
from errno import EAGAIN, EFAULT, EINTR, EINVAL, ENOMEM, EPERM, ESRCH
from signal import (
    SIG_BLOCK,
    SIG_SETMASK,
    SIG_UNBLOCK,
    SIGCHLD,
    SIGHUP,
    SIGKILL,
    SIGPIPE,
    SIGSEGV,
    SIGSTOP,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
)

import pytest

from tests.runtime.scripts import (
    ARENA,
    BAD_ADDRESS,
    HIDDEN,
    PAGE,
    call,
    in_handler,
    interrupted,
    pages,
    run,
    store,
    thread,
)

SIGINFO, RESTORER, ONSTACK = 4, 0x4000000, 0x8000000
RESTART, NODEFER, RESETHAND = 0x10000000, 0x40000000, 0x80000000
DEFAULT, IGNORE = 0, 1
QUEUED = 2**32 - 1  # SI_QUEUE
DISABLE = 2
SIGNALS = [SIGHUP, SIGUSR1, SIGSEGV, SIGUSR2, SIGCHLD, 40, 41, 64]
STACK, STACK_SIZE = ARENA + 16 * PAGE, 256 * PAGE
MAP_STACK = call("mmap", STACK, STACK_SIZE, 3, 0x32, -1, 0)
USE_STACK = call("sigaltstack", [STACK, 0, STACK_SIZE], 0)


def bits(*numbers):
    return sum(1 << number - 1 for number in numbers)


def action(number, handler="handler", flags=0, mask=0):
    return call(
        "rt_sigaction", number, [handler, SIGINFO | RESTORER | flags, "restorer", mask], 0, 8
    )


def set_mask(how, mask):
    return call("rt_sigprocmask", how, [mask], [0], 8)


def kill(number):
    return call("kill", "pid", number)


def queue(number, value):
    return call("rt_sigqueueinfo", "pid", number, [number, QUEUED, 0, value, *[0] * 12])


def random_step(rng):
    number, mask = rng.choice(SIGNALS), bits(*rng.sample(SIGNALS, rng.randrange(len(SIGNALS))))
    flags = rng.choice([0, NODEFER]) | rng.choice([0, ONSTACK])
    steps = {
        action(number, flags=flags, mask=rng.choice([0, mask])): 3,
        action(number, IGNORE): 0.5,
        action(SIGCHLD, rng.choice([DEFAULT, "handler"]), RESETHAND): 0.5,
        set_mask(rng.choice([SIG_BLOCK, SIG_BLOCK, SIG_UNBLOCK, SIG_SETMASK]), mask): 4,
        kill(number): 3,
        call("tgkill", "pid", "pid", number): 3,
        queue(number, rng.randrange(1000)): 3,
        in_handler(kill(number)): 1,
        in_handler(set_mask(SIG_SETMASK, mask)): 0.5,
        call("rt_sigpending", [0], 8): 2,
        call("ppoll", 0, 0, [0, 0], [mask], 8): 1,
        call("rt_sigtimedwait", [mask], [0, 0, HIDDEN, *[0] * 13], [0, 0], 8): 1,
    }
    return rng.choices(list(steps), list(steps.values()))[0]


@pytest.mark.parametrize("seed", range(20))
def test_random_calls_run_the_same_handlers(as_on_linux, seed):
    rng = random.Random(seed)
    script = [MAP_STACK, USE_STACK, *map(action, SIGNALS), *(random_step(rng) for _ in range(400))]
    lines = as_on_linux(script)
    assert len(lines) == len(script)
    assert sum("{signal" in line for line in lines) > 20


def test_only_realtime_signals_queue_and_they_keep_their_order(as_on_linux):
    script = [action(SIGUSR1, mask=-1), action(40), set_mask(SIG_BLOCK, -1)]
    script += [queue(number, value) for value in (1, 2, 3) for number in (40, SIGUSR1)]
    handlers = as_on_linux([*script, set_mask(SIG_SETMASK, 0)])[-1].split("{")[1:]
    seen = [(int(words[1]), int(words[5])) for words in map(str.split, handlers)]
    assert seen == [(SIGUSR1, 1), (40, 1), (40, 2), (40, 3)]


@pytest.mark.parametrize(
    ("script", "number"),
    [
        ([kill(SIGTERM)], SIGTERM),
        ([set_mask(SIG_BLOCK, -1), kill(SIGTERM), kill(SIGKILL)], SIGKILL),
        ([action(SIGHUP, flags=RESETHAND), kill(SIGHUP), kill(SIGHUP)], SIGHUP),
        (
            [action(SIGPIPE, 0), call("pipe2", [0], 0), call("close", 3), call("write", 4, [0], 8)],
            13,
        ),
        ([action(SIGSEGV), set_mask(SIG_BLOCK, -1), store(ARENA, 1)], SIGSEGV),
        ([action(SIGSEGV, IGNORE), store(ARENA, 1)], SIGSEGV),
        ([USE_STACK, action(SIGHUP, flags=ONSTACK), kill(SIGHUP)], SIGSEGV),
    ],
    ids=["default", "kill", "reset", "pipe", "blocked fault", "ignored fault", "no stack"],
)
def test_a_signal_ends_the_rank(as_on_linux, script, number):
    assert as_on_linux(script)[len(script) - 1] == f"killed by {number:d}"


@pytest.mark.parametrize(("mapped", "code"), [(False, 1), (True, 2)])
def test_a_handler_mends_a_fault_and_the_store_is_tried_again(as_on_linux, mapped, code):
    script = [call("mmap", ARENA, PAGE, 1, 0x32, -1, 0)] * mapped
    script += [action(SIGSEGV), in_handler(call("mmap", ARENA, PAGE, 3, 0x32, -1, 0))]
    fault, page = as_on_linux([*script, store(ARENA, 7), pages(ARENA, 1)])[-2:]
    assert fault.startswith(f"{{signal 11 code {code} detail {ARENA} ")
    assert page == "w7"


@pytest.mark.parametrize("flags", [0, RESTART])
@pytest.mark.parametrize("source", ["eventfd", "pipe"])
def test_an_interrupted_read_starts_again_only_if_asked(as_on_linux, source, flags):
    make, writer = (call("pipe2", [0], 0), 4) if source == "pipe" else (call("eventfd2", 0, 0), 3)
    script = [make, action(SIGUSR1, flags=flags), in_handler(call("write", writer, [7], 8))]
    line = as_on_linux([*script, interrupted(SIGUSR1, call("read", 3, [0], 8))])[-1]
    assert line.endswith("} 8 [7]" if flags else f"}} {-EINTR} [0]")


@pytest.mark.parametrize(
    "step",
    [
        call("pause"),
        call("poll", 0, 0, -1),
        call("epoll_pwait", 3, [0, 0], 1, -1, [bits(SIGHUP)], 8),
        call("nanosleep", [1000, 0], 0),
        call("rt_sigsuspend", [bits(SIGHUP)], 8),
        call("rt_sigtimedwait", [bits(SIGHUP)], 0, 0, 8),
    ],
    ids=lambda step: step.split()[0],
)
def test_a_wait_never_starts_again_after_a_handler(as_on_linux, step):
    script = [call("epoll_create1", 0), action(SIGUSR1, flags=RESTART), interrupted(SIGUSR1, step)]
    wait, mask = as_on_linux([*script, set_mask(SIG_BLOCK, 0)])[-2:]
    assert f"}} {-EINTR}" in wait
    assert mask == "0 [0] [0]"


def test_a_call_that_is_ready_keeps_a_signal_pending_that_its_mask_would_let_in(as_on_linux):
    script = [call("eventfd2", 1, 0), action(SIGUSR1), set_mask(SIG_BLOCK, -1), kill(SIGUSR1)]
    script += [call("ppoll", [3 | 1 << 32], 1, 0, [0], 8), call("rt_sigpending", [0], 8)]
    assert as_on_linux(script)[-1] == f"0 [{bits(SIGUSR1)}]"


def test_the_signal_stack_cannot_change_while_in_use(as_on_linux):
    script = [MAP_STACK, USE_STACK, action(SIGUSR1, flags=ONSTACK)]
    script += [in_handler(call("sigaltstack", [0, DISABLE, 0], 0)), kill(SIGUSR1)]
    assert f"stack 1 {-EPERM} " in as_on_linux(script)[-1]


BLOCK_ALL = set_mask(SIG_BLOCK, -1)


@pytest.mark.parametrize(
    ("steps", "takers"),
    [
        ([kill(SIGUSR1)], [1]),
        ([call("tgkill", "pid", "pid+2", SIGUSR1)], [2]),
        ([call("tgkill", "pid", "pid", SIGUSR1)], []),
        ([thread(1), BLOCK_ALL, thread(0), kill(SIGUSR1)], [2]),
        ([call("tgkill", "pid", "pid+2", SIGUSR1), action(SIGUSR1, IGNORE), action(SIGUSR1)], []),
    ],
    ids=["any", "named", "named but blocking", "the only one", "ignored since"],
)
def test_a_signal_reaches_one_thread_that_does_not_block_it(on_runtime, steps, takers):
    script = [action(SIGUSR1), BLOCK_ALL, thread(1), thread(2), thread(0), *steps]
    lines = run(on_runtime, [*script, thread(0), thread(1), thread(2)])[-3:]
    assert [index for index, line in enumerate(lines) if f"signal {SIGUSR1:d} " in line] == takers


ERRORS = {
    "signal 0": (action(0), EINVAL),
    "signal 65": (action(65), EINVAL),
    "catch SIGKILL": (action(SIGKILL), EINVAL),
    "catch SIGSTOP": (action(SIGSTOP), EINVAL),
    "bad action": (call("rt_sigaction", SIGHUP, BAD_ADDRESS, 0, 8), EFAULT),
    "how": (set_mask(9, 1), EINVAL),
    "bad mask": (call("rt_sigprocmask", SIG_BLOCK, BAD_ADDRESS, 0, 8), EFAULT),
    "send 65": (kill(65), EINVAL),
    "send -1": (queue(-1, 0), EINVAL),
    "no such thread": (call("tgkill", "pid", 2**31 - 1, 0), ESRCH),
    "none pending": (call("rt_sigtimedwait", [1], 0, [0, 1000], 8), EAGAIN),
    "bad time": (call("rt_sigtimedwait", [1], 0, [0, 10**9], 8), EINVAL),
    "small stack": (call("sigaltstack", [STACK, 0, 100], 0), ENOMEM),
    "stack's flags": (call("sigaltstack", [STACK, 8, STACK_SIZE], 0), EINVAL),
    "size of a mask": (call("rt_sigprocmask", SIG_BLOCK, [1], 0, 4), EINVAL),
    "size of an action's mask": (call("rt_sigaction", SIGHUP, 0, 0, 128), EINVAL),
    "suspend with no mask": (call("rt_sigsuspend", 0, 8), EFAULT),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_bad_call_fails_and_changes_nothing(as_on_linux, name):
    step, error = ERRORS[name]
    result, mask = as_on_linux([step, set_mask(SIG_BLOCK, 0)])
    assert (result.split()[0], mask) == (str(-error), "0 [0] [0]")
