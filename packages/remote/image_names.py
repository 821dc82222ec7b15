"""The names of container images: docker://[HOST/]REPOSITORY[:TAG][@DIGEST]."""

from __future__ import annotations

import re
from typing import NamedTuple

from osvhpc.core.errors import UsageError

SCHEME = "docker://"
DOCKER_HUB = "docker.io"
_HOST = re.compile(r"([A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_NAME = re.compile(
    r"(?P<repository>[a-z0-9]+(?:(?:[./]|__?|-+)[a-z0-9]+)*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


class ImageName(NamedTuple):
    host: str
    repository: str
    tag: str
    digest: str

    def __str__(self) -> str:
        ending = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{SCHEME}{self.host}/{self.repository}{ending}"


def read(text: str) -> ImageName:
    """As Docker does, it takes the first part for a host only if that looks like one."""
    host, slash, rest = text.removeprefix(SCHEME).partition("/")
    if not slash or not (host == "localhost" or "." in host or ":" in host):
        host, rest = DOCKER_HUB, text.removeprefix(SCHEME)
    if not (found := _NAME.fullmatch(rest)) or not _HOST.fullmatch(host):
        raise UsageError(
            f"{re.sub('//.*:.*@(?!sha256)', '//', text)!r} is not an image's name",
            "write docker://[HOST/]NAME[:TAG] or ...@sha256:DIGEST, with NAME in lower case",
        )
    host, repository = DOCKER_HUB if host == "index.docker.io" else host, found["repository"]
    if host == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    digest = found["digest"] or ""
    return ImageName(host, repository, found["tag"] or ("" if digest else "latest"), digest)
