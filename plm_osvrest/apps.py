"""Starts programs through OSv's /app route, which OSv's own REST server has as well as ours."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

from plm_osvrest.client import RestClient, RestError

_POLL_SECONDS = 0.05


def command(argv: Sequence[str]) -> str:
    """ARGV as both servers read it back. OSv's takes every `$` for a variable."""
    for word in argv:
        if "$" in word or "\0" in word:
            raise RestError(f"OSv's /app route cannot pass the argument {word!r}; use a variable")
    escaped = (word.replace("\\", "\\\\").replace('"', '\\"') for word in argv)
    return " ".join(f'"{word}"' for word in escaped)


async def await_server(client: RestClient, seconds: float) -> str:
    """The guest's version of OSv, once its server answers."""
    deadline = asyncio.get_running_loop().time() + seconds
    while (left := deadline - asyncio.get_running_loop().time()) > 0:
        try:  # a forwarded port takes a connection before the guest can
            return await asyncio.wait_for(client.version(), min(left, 1))
        except (RestError, asyncio.TimeoutError):
            await asyncio.sleep(_POLL_SECONDS)
    raise RestError(f"the guest's REST server did not answer within {seconds:g} s")


async def start(client: RestClient, argv: Sequence[str], env: Mapping[str, str]) -> int:
    """Gives the program's id. ENV joins the guest's one environment, and the program gets a copy.

    Never try again after a failure: each request that arrives starts the program."""
    line = command(argv)
    for name, value in env.items():
        await client.request("POST", f"/env/{name}", [("val", value)])
    answer = await client.json("PUT", "/app/", [("command", line), ("new_program", "true")])
    if not str(answer).isdecimal():
        raise RestError(f"the guest started {argv[0]}, and gave {answer!r} for its id")
    return int(answer)


async def wait(client: RestClient, program: int) -> None:
    """The route tells no exit status."""
    while str(await client.json("GET", "/app/finished", [("tid", program)])) != "1":
        await asyncio.sleep(_POLL_SECONDS)
