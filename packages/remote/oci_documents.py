"""The JSON documents of a container image, as a registry and an OCI layout both have them.

What is wrong with one is a ValueError.
"""

from __future__ import annotations

import hashlib
from typing import Annotated

import msgspec

LARGEST = 8 << 20
DIGEST = r"(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})"
Digest = Annotated[str, msgspec.Meta(pattern=rf"\A{DIGEST}\Z")]


class ForeignError(ValueError):
    """The image is for another kind of machine."""


class Platform(msgspec.Struct):
    os: str = "linux"
    architecture: str = "amd64"
    variant: str | None = None

    @property
    def is_native(self) -> bool:
        return self.os in ("linux", "") and self.architecture in ("amd64", "x86_64", "")

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"[:60]

    def require_native(self) -> None:
        if not self.is_native:
            raise ForeignError(f"it is for {self}")


class Descriptor(msgspec.Struct):
    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0)]
    platform: Platform | None = None

    @property
    def path(self) -> str:
        """In a layout."""
        return "blobs/" + self.digest.replace(":", "/")


class Manifest(msgspec.Struct):
    """An image's, with a config; or an index, with manifests."""

    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []

    def native(self) -> Descriptor:
        """An index's manifest for this machine. Of several, the one that asks least of the CPU."""
        listed = [(each.platform or Platform(), each) for each in self.manifests]
        if not listed:
            raise ValueError("it lists no image")
        fitting = [(of.variant or "", each) for of, each in listed if of.is_native]
        if not fitting:
            raise ForeignError(f"it is for {', '.join(sorted({str(of) for of, _ in listed})[:8])}")
        least = min(variant for variant, _ in fitting)
        images = {each.digest: each for variant, each in fitting if variant == least}
        if len(images) > 1:
            raise ValueError(f"it holds {len(images)} images, and must hold one")
        return images.popitem()[1]


class Defaults(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None


class Layers(msgspec.Struct):
    diff_ids: list[Digest] = []


class Config(Platform):
    config: Defaults | None = None
    rootfs: Layers = msgspec.field(default_factory=Layers)


def sha256(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def checked(data: bytes, digest: str) -> bytes:
    algorithm, _, number = digest.partition(":")
    if hashlib.new(algorithm, data).hexdigest() != number:
        raise ValueError(f"{digest[:19]} does not have that digest")
    return data
