"""Container images: OCI layouts and what `docker save` writes, as folders or out of an archive."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from osvhpc.composer.roots import tars
from osvhpc.composer.roots.builder import OTHER_ARCHITECTURE, Builder
from osvhpc.composer.roots.root_file import Record, UnfitError
from osvhpc.packages.remote import oci_documents as documents
from osvhpc.packages.remote.oci_documents import Config, Descriptor, Manifest

Opener = Callable[[str], io.BufferedReader]
"""Opens a file by its path in the layout."""

OCI_INDEX, DOCKER_INDEX = "index.json", "manifest.json"
_MOST_NESTING = 4


class _Saved(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str]


class Image(NamedTuple):
    record: Record
    layers: list[tuple[str, str, str]]
    """Each one's path, its digest if the layout states one, and the digest of its plain tar."""
    size: int


def is_layout(has: Callable[[str], bool]) -> bool:
    """Whether a folder, which HAS some names, holds an image and is not a root itself."""
    is_saved = has(DOCKER_INDEX) and not any(map(has, ("usr", "bin", "lib", "lib64")))
    return has("oci-layout") or is_saved


def _read(opener: Opener, path: str) -> bytes:
    with opener(path) as file:
        return file.read(documents.LARGEST)


def _blob(opener: Opener, wanted: Descriptor) -> bytes:
    return documents.checked(_read(opener, wanted.path), wanted.digest)


def _of_oci(opener: Opener) -> tuple[bytes, list[tuple[str, str]]]:
    manifest = msgspec.json.decode(_read(opener, OCI_INDEX), type=Manifest)
    for _ in range(_MOST_NESTING):
        if manifest.config:
            layers = [(each.path, each.digest) for each in manifest.layers]
            return _blob(opener, manifest.config), layers
        manifest = msgspec.json.decode(_blob(opener, manifest.native()), type=Manifest)
    raise ValueError("its indexes lead to no image")


def _of_docker(opener: Opener) -> tuple[bytes, list[tuple[str, str]]]:
    images = msgspec.json.decode(_read(opener, DOCKER_INDEX), type=list[_Saved])
    if len({image.config for image in images}) != 1:
        raise UnfitError(f"it holds {len(images)} images", "save one image alone")
    return _read(opener, images[0].config), [(path, "") for path in images[0].layers]


def examine(opener: Opener, *, is_oci: bool) -> Image:
    """What the image is, without reading its layers."""
    try:
        text, layers = (_of_oci if is_oci else _of_docker)(opener)
        config = msgspec.json.decode(text, type=Config)
        config.require_native()
        if len(layers) != len(config.rootfs.diff_ids):
            raise ValueError("its configuration lists other layers")
        size = 0
        for path, _ in layers:
            with opener(path) as file:
                size += file.seek(0, io.SEEK_END)
    except documents.ForeignError as error:
        raise UnfitError(str(error), OTHER_ARCHITECTURE) from None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise UnfitError(f"it lacks {error.filename}") from None
    except (ValueError, RecursionError) as error:
        raise UnfitError(f"its description is unusable ({error})") from None
    defaults = config.config or documents.Defaults()
    pairs = (text.partition("=") for text in defaults.env or () if "\0" not in text)
    environment = {name: value for name, equals, value in pairs if name and equals}
    command = [*(defaults.entrypoint or ()), *(defaults.cmd or ())]
    record = Record(documents.sha256(text).partition(":")[2], environment, [], command)
    plain = config.rootfs.diff_ids
    return Image(record, [(*layer, each) for layer, each in zip(layers, plain, strict=True)], size)


def add(opener: Opener, image: Image, root: Builder) -> None:
    for path, packed, plain in image.layers:
        with opener(path) as file:
            tars.add(file, root, packed="" if packed == plain else packed, plain=plain)
