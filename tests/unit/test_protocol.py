"""Typed, versioned messages between a job's processes."""

import asyncio
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.plan import Place
from osvhpc.job.agent import services
from osvhpc.job.protocol.common import Done, Proceed
from osvhpc.job.protocol.leader import Booted, LeadJob
from osvhpc.job.protocol.migration import HoldConnection, ReceiveGuest, SendGuest
from osvhpc.job.protocol.snapshot import SaveGuests
from osvhpc.net import connections, messages
from plm_osvrest.launch_agent import StartDaemon

REQUESTS = (*services.OF_EVERY_AGENT, LeadJob)
NOT_UTF8 = "caf\udce9"
PLACE = Place("v-1", 1, guests=(("v-1", 1, 4),), common=Path("/", NOT_UTF8))


def delivered(send, *kinds):
    async def run():
        ours, theirs = socket.socketpair()
        with (
            connections.Connection(ours, "there") as near,
            connections.Connection(theirs, "far") as far,
        ):
            await send(near)
            return await messages.receive(far, *kinds)

    return asyncio.run(run())


def raw(fields):
    data = json.dumps(fields).encode()
    return lambda line: line.write(struct.pack("<I", len(data)) + data)


@pytest.mark.parametrize(
    "message",
    [
        StartDaemon("node", f"orted {NOT_UTF8}", {NOT_UTF8: NOT_UTF8, "error": ""}, "/"),
        SaveGuests("suspend", Path("/", NOT_UTF8)),
        SendGuest("v-1", connections.Address("node", "/agent", 7, "token"), alone=True),
        HoldConnection("move", None),
        ReceiveGuest("move", 1, PLACE, 4, "node", False, "auto", {"machine": {"file": NOT_UTF8}}),
        Booted([(1, "v-1", 4)], [NOT_UTF8]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_as_it_was_sent(message):
    assert delivered(lambda line: messages.send(line, message), *REQUESTS, Booted) == message


@pytest.mark.parametrize(
    ("fields", "version"),
    [
        ({"do": "save", "phase": "suspend", "folder": "/"}, 1),
        ({"error": "the agent failed: KeyError('lead-job')", "hint": "", "status": 125}, 1),
        ({"do": "done", "version": connections.VERSION + 1}, connections.VERSION + 1),
    ],
)
def test_a_peer_of_another_version_is_named(fields, version):
    with pytest.raises(OsvhpcError, match=f"on far speaks version {version} ") as caught:
        delivered(raw(fields), Done)
    assert "the installation that started the job" in caught.value.hint


def test_no_request_has_a_name_that_version_1_would_act_on():
    old = {"lead", "daemon", "frames", "console", "sample", "save", "resume", "send", "park"}
    names = {kind.__struct_config__.tag for kind in REQUESTS}
    assert len(names) == len(REQUESTS)
    assert names.isdisjoint(old | {"take", "forget"})


def test_a_message_out_of_turn_is_an_error():
    with pytest.raises(OsvhpcError, match="far sent a message that does not fit"):
        delivered(lambda line: messages.send(line, Proceed()), Done)


@settings(derandomize=True, max_examples=150)
@given(st.sampled_from(REQUESTS), st.data())
def test_any_fields_are_read_or_refused(kind, data):
    values = st.recursive(st.none() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4)
    fields = {name: data.draw(values) for name in kind.__struct_fields__}
    try:
        message = messages.decode({"do": kind.__struct_config__.tag, **fields}, "far", *REQUESTS)
    except OsvhpcError:
        return
    assert type(message) is kind


def test_a_one_shot_agent_starts_without_the_messages():
    code = "import sys, osvhpc.job.agent.one_shot; print('osvhpc.net.messages' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
