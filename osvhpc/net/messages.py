"""Typed messages on a connection between a job's processes."""

from __future__ import annotations

import functools
import operator
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from osvhpc.core.errors import OsvhpcError
from osvhpc.net import connections
from osvhpc.net.connections import Address, Connection


def _tag(class_name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "-", class_name).lower()


class Message(msgspec.Struct, tag_field="do", tag=_tag, forbid_unknown_fields=True):
    """On the wire, LeadJob is {"do": "lead-job", ...}."""


M = TypeVar("M", bound=Message)


def _encode(message: Message) -> dict[str, Any]:
    # msgspec's own JSON refuses the surrogates with which Python keeps bytes that are not UTF-8,
    # and paths and variables may hold those.
    fields: dict[str, Any] = msgspec.to_builtins(message, enc_hook=Path.__fspath__)
    return fields


def decode(fields: dict[str, Any], peer: str, *kinds: type[M]) -> M:
    """FIELDS as one of the KINDS that may come now."""
    try:
        message: M = msgspec.convert(
            fields, functools.reduce(operator.or_, kinds), dec_hook=lambda kind, text: kind(text)
        )
    except msgspec.ValidationError as error:
        raise OsvhpcError(
            f"{peer} sent a message that does not fit here ({error})",
            "all of a job's nodes must use one installation of osvhpc",
        ) from None
    return message


async def send(connection: Connection, message: Message) -> None:
    await connection.send(**_encode(message))


async def receive(connection: Connection, *kinds: type[M]) -> M:
    """The next message. If the other end sent an error, that is raised here."""
    return decode(await connection.receive(), connection.peer, *kinds)


async def ask(connection: Connection, message: Message, answer: type[M]) -> M:
    await send(connection, message)
    return await receive(connection, answer)


async def call(address: Address, request: Message) -> Connection:
    """A new connection, on which REQUEST has been sent."""
    return await connections.call(address, **_encode(request))
