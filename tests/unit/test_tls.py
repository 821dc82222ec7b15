"""Agents' connections between nodes are encrypted."""

import asyncio
import contextlib
import random
import socket

import pytest

from osvhpc.net import connections

SECRET = "the user's own words"


@contextlib.asynccontextmanager
async def overheard(folder, serve, spoil=lambda data: data):
    """An agent's address behind a relay on loopback, and the bytes that pass that."""
    listener = connections.Listener("127.0.0.1", folder / "agent", serve, tcp=True)
    heard = bytearray()

    async def copy(reader, writer, change):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                heard.extend(data)
                writer.write(change(data))
            writer.write_eof()

    async def relay(near_in, near_out):
        far_in, far_out = await asyncio.open_connection("127.0.0.1", listener.address.port)
        with contextlib.closing(near_out), contextlib.closing(far_out):
            await asyncio.gather(copy(near_in, far_out, spoil), copy(far_in, near_out, bytes))

    server = await asyncio.start_server(relay, "127.0.0.1")
    try:
        yield listener.address._replace(port=server.sockets[0].getsockname()[1]), heard
    finally:
        server.close()
        await listener.close()


async def echo(connection, request):
    await connection.send(text=request["text"])


def test_nothing_of_a_message_can_be_overheard(tmp_path):
    async def run():
        async with overheard(tmp_path, echo) as (address, heard):
            with await connections.call(address, "echo", text=SECRET * 5000) as connection:
                return await connection.receive(), heard, address.token

    answer, heard, token = asyncio.run(run())
    assert answer == {"text": SECRET * 5000}
    assert len(heard) > 10_000 * len(SECRET)
    assert [text for text in (SECRET, '"echo"', token) if text.encode() in heard] == []


def test_a_caller_with_another_token_is_not_served(tmp_path):
    async def run():
        async with overheard(tmp_path, echo) as (address, _):
            await connections.call(address._replace(token="guess"), "echo", text="")

    with pytest.raises(connections.ConnectionLostError, match="does not know the job's token"):
        asyncio.run(run())


def test_a_message_that_was_changed_on_its_way_is_not_served(tmp_path):
    served, spoiling = [], []

    async def note(_, request):
        served.append(request)

    def spoil(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if spoiling else data

    async def run():
        async with overheard(tmp_path, note, spoil) as (address, _):
            with await connections.connect(address) as connection:
                spoiling.append(True)
                await connection.send(do="echo")
                await connection.receive()

    with pytest.raises(connections.OsvhpcError, match="lost the agent"):
        asyncio.run(run())
    assert served == []


def test_a_stream_that_is_handed_on_stays_encrypted_and_ends_one_way_at_a_time(tmp_path):
    data = SECRET.encode() + random.Random(1).randbytes(3 << 20)

    async def read_all(sock):
        parts = []
        while part := await asyncio.get_running_loop().sock_recv(sock, 1 << 18):
            parts.append(part)
        return b"".join(parts)

    async def reverse(connection, _):
        with connection.hand_on() as sock:
            await asyncio.get_running_loop().sock_sendall(sock, (await read_all(sock))[::-1])

    async def run():
        async with overheard(tmp_path, reverse) as (address, heard):
            with await connections.call(address, "reverse") as connection:
                sock = connection.hand_on()
            with sock:
                await asyncio.get_running_loop().sock_sendall(sock, data)
                sock.shutdown(socket.SHUT_WR)
                return await read_all(sock), heard

    answer, heard = asyncio.run(run())
    assert answer == data[::-1]
    assert SECRET.encode() not in heard
