"""How both guests read a rank proxy's messages. Calls that go well are in the other tests here."""

from errno import EIO, EPIPE

import pytest

from osvhpc.runtime.abi import wire
from tests.runtime.targets import BYTEWISE, OPENS, READY, REPLY, RING, TRIMMED, message, signal

ANSWER = message(REPLY, 1, 3, b"abc")


@pytest.fixture(params=[0, BYTEWISE, RING], ids=["at once", "bytewise", "ring"])
def osv_hears(request, parse):
    def hear(*messages, shape=TRIMMED, way=request.param):
        return parse("wire-osv", bytes([shape | way]) + b"".join(messages))[0].decode()

    return hear


def test_replies_signals_and_readiness_are_told_apart(osv_hears):
    heard = osv_hears(signal(10), message(READY, 3, 1 << 16 | 5), ANSWER, signal(15))
    assert heard == "3 [abc] signal 10 signal 15 ready 5"


def test_only_its_own_channel_is_heard(osv_hears):
    theirs = (
        message(wire.MESSAGE_CHANNEL, 7)
        + signal(10)
        + message(wire.MESSAGE_GONE, 7)
        + message(wire.MESSAGE_CHANNEL, 0)
    )
    assert osv_hears(theirs, ANSWER, way=0) == "3 [abc]"
    assert osv_hears(message(wire.MESSAGE_GONE, 0), ANSWER, way=0) == f"{-EIO} []"


def test_a_call_takes_the_first_reply_with_its_tag(osv_hears):
    assert osv_hears(message(REPLY, 2, 1, b"x"), ANSWER, message(REPLY, 1, 1, b"y")) == "3 [abc]"


@pytest.mark.parametrize("number", [0, 65, 2**32 - 1])
def test_a_signal_that_does_not_exist_does_no_harm(osv_hears, number):
    assert osv_hears(signal(number), ANSWER).startswith("3 [abc]")


@pytest.mark.parametrize("shape", [0, TRIMMED, TRIMMED | OPENS])
def test_a_reply_with_too_little_data_fails_its_call(osv_hears, shape):
    assert osv_hears(message(REPLY, 1, 4, b"abc"), shape=shape) == f"{-EIO} []"


MALFORMED = {
    "kind": message(9, 1),
    "size": message(REPLY, 2, size=2**32 - 1),
    "negative descriptor": message(READY, -1),
    "huge descriptor": message(READY, 2**40),
    "short signal": message(2, data=b"x"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_nothing_is_believed_after_a_malformed_message(osv_hears, name):
    assert osv_hears(MALFORMED[name], ANSWER) == f"{-EIO} []"


def test_a_reply_that_is_cut_off_fails_its_call(osv_hears):
    assert {osv_hears(ANSWER[:size]) for size in (0, 10, 24, 26)} == {f"{-EIO} []"}


@pytest.mark.parametrize(
    ("said", "heard"),
    [
        (signal(10) + ANSWER + signal(15), "3 [abc] signal 10 signal 15"),
        (message(REPLY, 1, 17, b"x" * 17), f"{-EPIPE} []"),
        (message(REPLY, 2) + ANSWER, f"{-EPIPE} []"),
        (ANSWER[:10], f"{-EPIPE} []"),
        (message(REPLY, 1, 99, b"abc"), f"{-EPIPE} []"),
        (message(9, 1), f"{-EPIPE} []"),
        (signal(65) + ANSWER, f"{-EPIPE} []"),
    ],
    ids=["sound", "too long", "unknown tag", "cut off", "result", "kind", "no such signal"],
)
def test_a_linux_guest_reads_a_reply_or_gives_up(parse, said, heard):
    assert parse("wire-linux", bytes([TRIMMED]) + said) == [heard.encode()]
