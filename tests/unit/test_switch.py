"""The switch, with no guests: its routes, its rings, and what a hostile guest can do to it."""

import asyncio
import os
import random
import signal
import socket

import pytest

from osvhpc.guests import toolchain
from osvhpc.net import addresses, switch
from tests.unit import switches
from tests.unit.switches import DATA, OPEN, REFUSE, Nodes, frame, packet, until, with_length

CPUS = tuple(sorted(os.sched_getaffinity(0))[:2])
WAYS = {"sleeping": {}, "polling": {"cpus": CPUS[:1], "least_threads": 1}}


@pytest.fixture(scope="module")
def program():
    return toolchain.build(
        "switch", ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover")
    )


@pytest.fixture(params=WAYS)
def nodes(request, program):
    return Nodes(program, **WAYS[request.param])


def test_frames_reach_their_guest_alone_however_they_are_cut(nodes):
    chance = random.Random(1)
    frames = [
        (chance.choice([2, 257, 9]), chance.randbytes(chance.choice([0, 30, 3000, switch.MTU])))
        for _ in range(200)
    ]

    async def check(nodes):
        places = {1: "near", 2: "near", 257: "far"}
        guests = {number: await nodes.guest(node, number) for number, node in places.items()}
        left = b"".join(with_length(frame(to, 1, body)) for to, body in frames)
        while left:
            await guests[1].write(left[: (cut := chance.choice([1, 7, 999, 99999]))])
            left = left[cut:]
        for number in (2, 257):
            wanted = [frame(to, 1, body) for to, body in frames if to == number]
            assert [await guests[number].read() for _ in wanted] == wanted
            assert nodes.switch(places[number]).traffic(number) == (14 + len(b"".join(wanted)), 14)

    nodes.run(check)


def test_the_switch_knows_every_address(program):
    def asking(asker, wanted):
        head = b"\xff" * 6 + addresses.mac(1) + bytes.fromhex("0806 0001 0800 0604 0001")
        addressed = socket.inet_aton(asker) + bytes(6) + socket.inet_aton(wanted)
        return with_length(head + addresses.mac(1) + addressed)

    async def check(nodes):
        guest = await nodes.guest("near", 1)
        await guest.write(asking("100.64.0.1", "100.64.0.1") + asking("0.0.0.0", "100.64.0.1"))
        await guest.write(asking("100.64.0.1", "10.0.0.1") + asking("100.64.0.1", "100.64.3.2"))
        reply = await guest.read()
        assert reply[20:32] == b"\0\2" + addresses.mac(0x302) + socket.inet_aton("100.64.3.2")

    assert addresses.address(addresses.number(3, 2)) == "100.64.3.2"
    Nodes(program).run(check)


@pytest.mark.parametrize("node", ["near", "far"])
def test_packets_cross_the_rings_in_order_though_the_receiver_lags(nodes, node):
    chance = random.Random(2)
    bodies = [chance.randbytes(chance.choice([0, 8, 5000, 65536])) for _ in range(200)]

    async def check(nodes):
        one, other = await nodes.guest("near", 1, 2), await nodes.guest(node, 2, 1)
        for body in bodies:
            await one.put(packet(2, 1, DATA, body))
        one.memory[switches.CHUNKS + switches.CHUNK_BYTES * 3 + 4] = 7
        await one.put(packet(2, 99, DATA), chunk=3, chunk_size=5)  # under another guest's name
        for body in (*bodies, b"\0\0\0\0\7"):
            assert await other.take() == packet(2, 1, DATA, body)

    nodes.run(check)


@pytest.mark.parametrize("node", ["near", "far"])
def test_a_large_packet_makes_the_switch_fetch_what_its_receiver_left(nodes, node):
    async def check(nodes):
        one, other = await nodes.guest("near", 1, 1), await nodes.guest(node, 2, 1)
        await other.put(packet(1, 2, DATA), rings=False)
        await one.put(packet(2, 1, DATA, bytes(4096)))
        assert await one.take() == packet(1, 2, DATA)

    nodes.run(check)


def test_a_guest_without_rings_refuses_streams(program):
    async def check(nodes):
        caller = await nodes.guest("near", 1, 1)
        await nodes.guest("far", 2)
        await caller.put(packet(2, 1, OPEN))
        assert await caller.take() == packet(1, 2, REFUSE)

    Nodes(program).run(check)


def test_frames_follow_a_guest_that_moved_and_outlive_a_broken_trunk(program):
    async def arrives(sender, receiver, body):
        """Frames may be lost meanwhile, so they are sent again as a guest would."""
        reading = asyncio.create_task(receiver.read())
        while not reading.done() or reading.result() != frame(2, 1, body):
            reading = asyncio.create_task(receiver.read()) if reading.done() else reading
            await sender.write(with_length(frame(2, 1, body)))
            await asyncio.wait([reading], timeout=0.05)

    async def check(nodes):
        sender, old = await nodes.guest("a", 1), await nodes.guest("b", 2)
        await arrives(sender, old, b"before")
        old.carrying.cancel()
        new = await nodes.guest("c", 2)
        await arrives(sender, new, b"passed on")
        nodes.switch("b").close()
        await arrives(sender, new, b"without the old node")
        nodes.trunks[-1].shutdown(socket.SHUT_RDWR)
        await arrives(sender, new, b"on a new trunk")

    Nodes(program).run(check)


@pytest.mark.parametrize("seed", range(3))
def test_a_hostile_guest_harms_only_itself(nodes, seed):
    chance = random.Random(seed)
    edges = [0, 1, 10, 11, 55, 56, 57, 65536, 65537, 65592, 65593, 2**18, 2**20, 2**31, 2**32 - 64]

    async def check(nodes):
        one, other = await nodes.guest("near", 1, 1), await nodes.guest("near", 2, 1)
        for _ in range(40):
            hostile = await nodes.guest("near", 3, 1)
            hostile[switches.RECEIVE_TAIL] = hostile[switches.RECEIVE_HEAD] = chance.choice(edges)
            to = chance.choice([3, 3, 77, 2**24 - 1])
            data = packet(to, 3, chance.randrange(9))[:15] + chance.choice([bytes, os.urandom])(41)
            await hostile.put(data, *(chance.choice(edges) for _ in range(3)))
            hostile[switches.SEND_HEAD] += chance.choice(edges)
            hostile.ring()
            await hostile.write(chance.choice(edges).to_bytes(4, "big") + data)
            await one.put(packet(2, 1, DATA, b"unharmed"))
            assert await other.take() == packet(2, 1, DATA, b"unharmed")

    nodes.run(check)


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
def test_polling_threads_follow_the_load(program):
    async def check(nodes):
        guest, own = await nodes.guest("near", 1, 1), nodes.switch("near")
        threads = [int(each) for each in os.listdir(f"/proc/{own.pid}/task")]
        await until(lambda: own.polling_threads == 1)
        # The ring is filled with large packets for the guest itself, and is sent over and over.
        for _ in range(switches.SEND_BYTES // 128):
            await guest.put(packet(1, 1, DATA), chunk_size=switches.CHUNK_BYTES)
        while own.polling_threads < 2:
            guest[switches.SEND_HEAD] = guest[switches.SEND_TAIL] + switches.SEND_BYTES
            guest[switches.RECEIVE_TAIL] = guest[switches.RECEIVE_HEAD]
            await asyncio.sleep(0)
        await until(lambda: own.polling_threads == 1)
        assert all({cpu} in map(os.sched_getaffinity, threads) for cpu in CPUS)
        assert not guest[switches.FOR_FRAMES]

    Nodes(program, cpus=CPUS, least_threads=1).run(check)


def test_the_end_of_the_switch_is_reported(program):
    async def check(nodes):
        guest = await nodes.guest("near", 1)
        os.kill(nodes.switch("near").pid, signal.SIGKILL)
        with pytest.raises(switch.SwitchError, match="ended with status -9"):
            await guest.carrying

    Nodes(program).run(check)


def test_an_adapter_that_is_not_there_is_named():
    async def check(nodes):
        with pytest.raises(switch.SwitchError, match="port named mlx5_99 is active"):
            await nodes.switch("near").start()

    Nodes(adapter="mlx5_99").run(check)
