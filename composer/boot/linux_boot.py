"""What the built-in Linux guest boots from: an unpacked kernel, and an initramfs."""

from __future__ import annotations

import lzma
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from osvhpc.composer.formats import cpio
from osvhpc.core import cache, places
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.packages.kernels.linux_kernels import GET_ONE, MODULE_FOLDERS, LinuxKernel

_SLOW_AND_UNUSED = (
    *("cubictcp_register", "crypto_kdf108_init", "blake2s_mod_init", "slab_sysfs_init"),
    *("init_kprobes", "init_kprobe_trace", "tracer_init_tracefs", "trace_eval_init"),
)
QUICK_BOOT = (
    # One user has the guest, and it lives for one job.
    *("mitigations=off", "rodata=off", "audit=0", "lsm=capability", "nokaslr"),
    # The hardware is known, so it need not be probed, timed or tested.
    *("8250.nr_uarts=1", "i8042.nokbd", "i8042.noaux", "no_timer_check", "tsc=reliable"),
    *("cryptomgr.notests", "nowatchdog", "random.trust_cpu=on"),
    f"initcall_blacklist={','.join(_SLOW_AND_UNUSED)}",
)
_FORMAT = 1
_KEPT = 512 << 20
_BOOT_MAGIC = slice(0x202, 0x206)
_SETUP_SECTORS = 0x1F1
_PAYLOAD = 0x248
_PVH_NOTE = re.compile(rb"\x04\0\0\0[\x04\x08]\0\0\0\x12\0\0\0Xen\0")


def _decompress(data: bytes) -> bytes:
    """DATA as it is, unless it is in a format known here."""
    if data.startswith(b"\xfd7zXZ"):
        return lzma.LZMADecompressor().decompress(data)
    if data.startswith(b"\x1f\x8b"):
        return zlib.decompressobj(wbits=31).decompress(data)
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        import zstandard  # slow to import, and Debian's kernels do without

        try:
            return zstandard.ZstdDecompressor().decompressobj().decompress(data)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
    return data


def unpack_kernel(image: bytes) -> bytes:
    """The ELF kernel inside a bzImage, if QEMU can start it; else the bzImage. An emulated CPU
    would take a second to unpack it."""
    offset, size = struct.unpack_from("<II", image, _PAYLOAD)
    start = (image[_SETUP_SECTORS] + 1) * 512 + offset
    if start + size > len(image):
        raise ValueError("it is cut off")
    payload = image[start : start + size]
    is_gzip = payload.startswith(b"\x1f\x8b")  # the others have their size appended
    kernel = _decompress(payload if is_gzip else payload[:-4])
    return kernel if _PVH_NOTE.search(kernel) and kernel.startswith(b"\x7fELF") else image


def kernel_file(kernel: LinuxKernel, *, pvh: bool = True) -> Path:
    """Without PVH, QEMU can start only a bzImage."""

    def make(path: Path) -> None:
        image = kernel.image.read_bytes()
        try:
            if image[_BOOT_MAGIC] != b"HdrS":
                raise ValueError("it has no x86 boot header")
            path.write_bytes(unpack_kernel(image) if pvh else image)
        except (ValueError, struct.error, lzma.LZMAError, zlib.error) as error:
            raise OsvhpcError(f"{kernel.image} is not a Linux kernel: {error}", GET_ONE) from None

    return cache.cached("linux", (_FORMAT, Identity.of(kernel.image), pvh), make, _KEPT)


def modules(
    kernel: LinuxKernel, wanted: Sequence[str], folders: Sequence[str] = MODULE_FOLDERS
) -> dict[str, bytes]:
    """Files for an initramfs. By name, each comes after those that it depends on."""
    files, built_in = kernel.module_files(folders), kernel.built_in()
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in built_in or name in ordered:
            return
        if name not in files:
            raise OsvhpcError(f"{kernel.modules} has no module {name}", GET_ONE)
        try:
            data = _decompress(files[name].read_bytes())
        except (ValueError, lzma.LZMAError, zlib.error) as error:
            raise OsvhpcError(f"{files[name]} is damaged: {error}", GET_ONE) from None
        depends = re.search(rb"\0depends=([\w,-]*)\0", data)
        for other in filter(None, depends[1].decode().split(",") if depends else []):
            add(other.replace("-", "_"))
        ordered[name] = data

    for name in wanted:
        add(name)
    return {f"/modules/{n:02}-{name}.ko": data for n, (name, data) in enumerate(ordered.items())}


def initramfs(kernel: LinuxKernel, drivers: Sequence[str], files: Mapping[str, str]) -> Path:
    """FILES are paths in the guest, with the host files that belong there."""

    def make(path: Path) -> None:
        contents = {name: Path(source).read_bytes() for name, source in files.items()}
        with path.open("wb") as out:
            cpio.write(contents | modules(kernel, drivers), out)

    # The name of a file in the cache tells its contents, however often it is made again.
    sources = [
        (n, s if s.startswith(places.cache()) else Identity.of(s)) for n, s in sorted(files.items())
    ]
    key = (_FORMAT, Identity.of(kernel.image), tuple(drivers), sources)
    return cache.cached("linux", key, make, _KEPT)
