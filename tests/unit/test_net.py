"""Connections between agents."""

import asyncio
import socket

import pytest

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.net import connections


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
