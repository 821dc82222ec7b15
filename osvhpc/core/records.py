"""The JSON records that osvhpc stores. Each carries its format's version, and msgspec checks it."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import replacing

T = TypeVar("T")


class DamagedError(OsvhpcError):
    """The file is not what osvhpc writes."""

    def __init__(self, name: object, cause: str, cure: str) -> None:
        super().__init__(f"{name} is damaged ({cause})", cure)


class NewerError(OsvhpcError):
    """The file has a later format than this osvhpc reads."""


class _Versioned(TypedDict):
    format: int


@contextlib.contextmanager
def reading(name: object, cure: str) -> Iterator[None]:
    """Turns the block's complaint about a value into a DamagedError for the file NAME."""
    try:
        yield
    except (ValueError, UsageError) as error:
        raise DamagedError(name, str(error), cure) from None
    except RecursionError:
        raise DamagedError(name, "it is nested too deeply", cure) from None


def convert(value: object, shape: type[T]) -> T:
    """VALUE, which came from JSON, as SHAPE. A ValueError says which field does not fit."""
    import msgspec  # not at the top: a job's `-I -S` processes load this module, and cannot find it

    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def versioned(data: bytes | str, name: object, newest: int) -> dict[str, Any]:
    """The fields of a record whose format is 1 to NEWEST. Call it inside `reading`."""
    # msgspec's own parser refuses the lone surrogates that stand for a file name's raw bytes.
    fields: dict[str, Any] = json.loads(data)
    version = convert(fields, _Versioned)["format"]
    if version > newest:
        raise NewerError(
            f"{name} has format {version}, which a newer osvhpc wrote",
            f"upgrade osvhpc: this one reads format {newest}",
        )
    if version < 1:
        raise ValueError(f"there is no format {version}")
    return fields


def load(data: bytes | str, shape: type[T], name: object, newest: int) -> T:
    """Like `versioned`, for a SHAPE that is a dataclass, a TypedDict or a Struct."""
    return convert(versioned(data, name, newest), shape)


def named_tuple(fields: dict[str, Any], shape: type[T]) -> T:
    """Like `convert`, for a NamedTuple that is stored by its fields' names and not as a list."""
    fields = getattr(shape, "_field_defaults", {}) | fields
    names = list(shape.__annotations__)
    if missing := [name for name in names if name not in fields]:
        raise ValueError(f"it lacks the field `{missing[0]}`")
    try:
        return convert([fields[name] for name in names], shape)
    except ValueError as error:  # it names the field by its number
        text = re.sub(r"\$\[(\d+)\]", lambda match: f"$.{names[int(match[1])]}", str(error))
        raise ValueError(text) from None


def save(path: Path, version: int, fields: Mapping[str, object]) -> None:
    """PATH is the whole new record, or as it was."""
    with replacing(path) as partial, partial.open("w") as file:
        file.write(json.dumps({"format": version, **fields}, indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())
