"""Compiles the small programs and libraries that tests look at."""

import os
import struct
import subprocess

_COMPILERS = {"c": "gcc", "c++": "g++", "f95": "gfortran"}


def build(path, source, *flags, language="c", compiler=None):
    """Compiles SOURCE into PATH, and returns its real path as text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler or _COMPILERS[language], "-w", "-pipe", "-o", path, "-x", language, "-"]
    command += ["-x", "none", "-Wl,--no-as-needed", *flags]
    result = subprocess.run(command, input=source.encode(), capture_output=True, cwd=path.parent)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return os.path.realpath(path)


def library(path, source="int answer = 42;", *flags, **options):
    return build(path, source, "-shared", "-fPIC", f"-Wl,-soname,{path.name}", *flags, **options)


def program(path, source="int main(void) { return 0; }", *flags, **options):
    return build(path, source, "-fPIE", "-pie", *flags, **options)


def without_sections(data):
    """As sstrip leaves a file."""
    return data[:0x28] + bytes(8) + data[0x30:0x3C] + bytes(4) + data[0x40:]


def foreign(data):
    """The same file, claiming to be for AArch64."""
    return data[:18] + struct.pack("<H", 183) + data[20:]


def loaded_size(data):
    """Where the last byte that the loader maps lies in the file."""
    (offset,), (count,) = struct.unpack_from("<Q", data, 0x20), struct.unpack_from("<H", data, 0x38)
    headers = struct.iter_unpack("<II6Q", data[offset : offset + 56 * count])
    return max(start + size for kind, _, start, _, _, size, _, _ in headers if kind == 1)


def rewrite_unnoticed(path, old, new):
    """Changes a file in place, keeping its size and putting its times back."""
    status, data = os.stat(path), path.read_bytes()
    assert old in data
    assert len(old) == len(new)
    with path.open("r+b") as file:
        file.write(data.replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
