"""Run in the lab node: packets between switches that have no guests, on a verbs device."""

import asyncio
import random
import socket

from osvhpc.net import switch
from tests.unit.switches import DATA, Nodes, packet

_chance = random.Random(1)
BODIES = [_chance.randbytes(_chance.choice([0, 8, 5000, 65536])) for _ in range(120)]


async def check(nodes):
    sender = await nodes.guest("near", 1, 1)
    for number, name in ((2, "near"), (3, "far")):
        receiver = await nodes.guest(name, number, 1)
        for body in BODIES:
            await sender.put(packet(number, 1, DATA, body))
        for body in BODIES:
            assert await receiver.take() == packet(number, 1, DATA, body)
    nodes.trunks[-1].shutdown(socket.SHUT_RDWR)
    taking = asyncio.create_task(receiver.take())
    while not taking.done():
        await sender.put(packet(3, 1, DATA, b"on a new trunk"))
        await asyncio.wait([taking], timeout=0.5)
    assert taking.result() == packet(3, 1, DATA, b"on a new trunk")


if __name__ == "__main__":
    Nodes(adapter=switch.ANY_ADAPTER).run(check, 600)
    Nodes(adapter="rxe0:1", cpus=(0,), least_threads=1).run(check, 600)
