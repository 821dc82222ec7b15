"""Lines between agents, and the switch."""

import asyncio
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.net import addresses, connections, switch


def with_listener(folder, check):
    served = []

    async def serve(line, request):
        served.append(request)
        if request["do"] == "fail":
            raise UsageError("no", "do otherwise")
        await line.send(heard=request["text"])

    async def run():
        listener = connections.Listener(socket.gethostname(), folder / "socket", serve, tcp=False)
        try:
            await check(listener.address)
        finally:
            await listener.close()

    asyncio.run(run())
    return served


def test_a_caller_is_served_and_gets_errors_whole(tmp_path):
    async def check(address):
        with await connections.call(address, "echo", text="\udcff\n") as line:
            assert await line.receive() == {"heard": "\udcff\n"}
        with await connections.call(address, "fail") as line, pytest.raises(OsvhpcError) as caught:
            await line.receive()
        assert (caught.value.message, caught.value.hint, caught.value.status) == (
            "no",
            "do otherwise",
            2,
        )

    assert len(with_listener(tmp_path, check)) == 2


def test_a_caller_without_the_token_is_not_heard(tmp_path):
    async def check(address):
        with pytest.raises(connections.ConnectionLostError):
            await connections.call(address._replace(token="guess"), "echo", text="")

    assert with_listener(tmp_path, check) == []


def packet(to, body):
    frame = addresses.mac(to) + addresses.mac(1) + b"\x08\x00" + body
    return struct.pack(">I", len(frame)) + frame


@given(
    st.lists(st.tuples(st.sampled_from([2, 257, 9]), st.binary(max_size=3000))), st.integers(1, 999)
)
def test_frames_reach_their_guest_alone_however_they_are_cut(frames, cut):
    async def run():
        loop = asyncio.get_running_loop()
        (near_end, far_end), guests = socket.socketpair(), {}

        async def dial(_):
            return near_end

        near, far = switch.Switch({257: "far"}.get, dial), switch.Switch({}.get, dial)
        tasks = [asyncio.create_task(far.carry_node(far_end))]
        for number, its_switch in ((1, near), (2, near), (257, far)):
            guests[number], port = socket.socketpair()
            guests[number].setblocking(False)
            tasks.append(asyncio.create_task(its_switch.carry_guest(number, port)))
        everything = [*frames, (2, b"end"), (257, b"end")]
        sent = b"".join(packet(*frame) for frame in everything)
        for start in range(0, len(sent), cut):
            await loop.sock_sendall(guests[1], sent[start : start + cut])
        for number in (2, 257):
            wanted, got = b"".join(packet(*f) for f in everything if f[0] == number), b""
            while len(got) < len(wanted):
                got += await loop.sock_recv(guests[number], 1 << 20)
            assert got == wanted
        for end in guests.values():
            end.close()

    asyncio.run(run())


def test_the_switch_knows_every_address():
    def asking(asker, wanted):
        head = b"\xff" * 6 + addresses.mac(1) + bytes.fromhex("0806 0001 0800 0604 0001")
        return (
            head + addresses.mac(1) + socket.inet_aton(asker) + bytes(6) + socket.inet_aton(wanted)
        )

    assert addresses.address(addresses.number(3, 2)) == "100.64.3.2"
    reply = switch.arp_reply(asking("100.64.0.1", "100.64.3.2"))
    assert reply[20:32] == b"\0\2" + addresses.mac(0x302) + socket.inet_aton("100.64.3.2")
    for asker, wanted in (
        ("100.64.0.1",) * 2,
        ("0.0.0.0", "100.64.0.1"),
        ("100.64.0.1", "10.0.0.1"),
    ):
        assert switch.arp_reply(asking(asker, wanted)) is None
