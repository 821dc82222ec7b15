"""The one place that reaches the internet."""

from __future__ import annotations

import io
import ipaddress
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import urljoin, urlsplit

import requests

from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import replacing

Progress = Callable[[str, int, int | None], None]
"""Takes a file's name, the bytes so far, and the total if it is known."""

Headers = Mapping[str, str] | None
_Report = Callable[[int, int | None], None]

PAUSES = (0.5, 2.0)  # between tries
_TIMEOUT = 30
_MOST_REDIRECTS = 10


class AbsentError(OsvhpcError):
    """The server has no such file."""


class UnauthorizedError(OsvhpcError):
    """The server asks who is calling."""

    def __init__(self, url: str, challenge: str) -> None:
        super().__init__(f"cannot download {shown(url)}: HTTP 401", "check the address")
        self.challenge = challenge


class Page(NamedTuple):
    body: bytes
    next_url: str | None
    """From the `Link` header."""


def shown(url: str) -> str:
    """URL without its user and password, for messages and records."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _admit(url: str) -> bool:
    """Raises unless URL may be fetched; true if it is on this machine."""
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        host = None
    if not host or not url.isprintable():
        raise UsageError(
            f"{shown(url)!r} is not a web address", "give one that starts with https://"
        )
    if settings.offline() and not is_loopback(host):
        raise OsvhpcError(
            f"OSVHPC_OFFLINE is set, so {shown(url)} is not fetched",
            "unset it, or download on another machine and import the files",
        )
    return is_loopback(host)


def _open(session: requests.Session, url: str, headers: Headers) -> requests.Response:
    """Follows redirects by hand, so that each step is admitted. Only the first server gets
    HEADERS, which may hold a secret."""
    first = url
    for _ in range(_MOST_REDIRECTS):
        session.trust_env = not _admit(url)  # no proxy for this machine's own addresses
        sent = headers if urlsplit(url)[:2] == urlsplit(first)[:2] else None
        response = session.get(
            url, headers=sent, stream=True, timeout=_TIMEOUT, allow_redirects=False
        )
        if not response.is_redirect:
            return response
        url = urljoin(url, response.headers["location"])
        response.close()
    raise OsvhpcError(f"{shown(url)} redirects without end", "check the address")


def _try(url: str, file: BinaryIO, limit: int, report: _Report, headers: Headers) -> str | None:
    file.seek(0)
    file.truncate()
    with requests.Session() as session, _open(session, url, headers) as response:
        if response.status_code == requests.codes.unauthorized:
            raise UnauthorizedError(url, response.headers.get("www-authenticate", ""))
        if response.status_code == requests.codes.not_found:
            raise AbsentError(f"{shown(url)} does not exist", "check the version and the address")
        if response.status_code != requests.codes.ok:
            raise requests.HTTPError(response=response)
        length = response.headers.get("content-length", "")
        total = int(length) if length.isdecimal() else None
        for block in response.iter_content(1 << 16):
            file.write(block)
            if file.tell() > limit:
                raise OsvhpcError(
                    f"{shown(url)} is larger than {limit >> 20} MiB", "check the address"
                )
            report(file.tell(), total)
        following = response.links.get("next", {}).get("url")
        return urljoin(response.url, following) if following else None


def _receive(url: str, file: BinaryIO, limit: int, report: _Report, headers: Headers) -> str | None:
    pauses = list(PAUSES)
    while True:
        try:
            return _try(url, file, limit, report, headers)
        except (requests.RequestException, ValueError) as error:
            response = getattr(error, "response", None)
            code = response.status_code if response is not None else 0
            if not pauses or (0 < code < 500 and code != requests.codes.too_many_requests):
                reason = f"HTTP {code}" if code else "the connection failed or was cut off"
                raise OsvhpcError(
                    f"cannot download {shown(url)}: {reason}", "check the network and https_proxy"
                ) from None
            time.sleep(pauses.pop(0))


def fetch(url: str, target: Path, limit: int, progress: Progress, headers: Headers = None) -> None:
    """TARGET appears only if the whole file arrived."""
    with replacing(target) as partial, partial.open("wb") as file:
        _receive(url, file, limit, lambda done, total: progress(target.name, done, total), headers)


def read(url: str, limit: int, headers: Headers = None) -> Page:
    """A listing or another small file."""
    file = io.BytesIO()
    next_url = _receive(url, file, limit, lambda done, total: None, headers)
    return Page(file.getvalue(), next_url)
