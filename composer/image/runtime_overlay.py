"""Replaces the runtime of a composed image for one boot, without changing the image's file.

An image holds the runtime of the osvhpc that composed it, which may have faults that have since
been mended, and may not speak today's protocols. A small qcow2 overlay adds today's runtime at the
end of the disk, and points the inode of /osvhpc/runtime.so at it.
"""

from __future__ import annotations

import struct
from pathlib import Path

from osvhpc.composer.formats import osv_disk, qcow2, rofs
from osvhpc.composer.image import record
from osvhpc.composer.image.image_reader import ImageFile
from osvhpc.core import cache
from osvhpc.core.files import Identity

_FORMAT = 1
_KEPT = 64 << 20
_EXTENT = struct.Struct("<QQ")  # an inode's last two fields: its first block and its size


def _write(image: ImageFile, runtime: bytes, path: Path) -> None:
    if record.RUNTIME not in image.inode_ends:
        raise ValueError(f"it has no {record.RUNTIME}")
    start = image.size + -image.size % qcow2.CLUSTER
    end = start + len(runtime) + -len(runtime) % qcow2.CLUSTER
    *partition, _ = osv_disk.PARTITION.unpack(
        image.read_at(osv_disk.ROOT_ENTRY, osv_disk.PARTITION.size)
    )
    extent = _EXTENT.pack((start - image.root_offset) // rofs.BLOCK, len(runtime))
    changes = {
        osv_disk.ROOT_ENTRY: osv_disk.PARTITION.pack(
            *partition, (end - image.root_offset) // rofs.BLOCK
        ),
        image.inode_ends[record.RUNTIME] - _EXTENT.size: extent,
        start: runtime,
    }

    def original(offset: int) -> bytes:
        size = min(qcow2.CLUSTER, image.size - offset)
        return image.read_at(offset, size) if size > 0 else b""

    with path.open("wb") as out:
        qcow2.write_overlay(out, end, changes, original)


def with_runtime(image: ImageFile, runtime: Path) -> Path:
    """The cached overlay. RUNTIME is in the cache too, so its name tells its contents."""
    (identity := Identity.of(image.fd)).settle()
    key = (_FORMAT, identity, image.record, runtime.name)
    return cache.cached(
        "overlays", key, lambda path: _write(image, runtime.read_bytes(), path), _KEPT
    )
