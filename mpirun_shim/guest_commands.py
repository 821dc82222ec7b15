"""Lets mpirun start a command that the host lacks, and an image or a stored package has."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from osvhpc.core import places, stubs
from osvhpc.core.config.options import Settings


def _offer(arguments: list[str], has: Callable[[str], bool]) -> list[str]:
    """Any word may be the command, so a name gets a stub at the end of PATH, where it does no
    harm. A path must be replaced, and only the first of each program's words is."""
    result, folders, found = [], [], False
    for word in arguments:
        found &= word != ":"
        if not found and not word.startswith(("-", ".")) and (found := has(word)):
            if word.startswith("/") and not os.path.exists(word):
                word = stubs.make(word)
            elif "/" not in word and not shutil.which(word):
                folders.append(os.path.dirname(stubs.make(word)))
        result.append(word)
    if folders:
        os.environ["PATH"] = os.pathsep.join((*os.get_exec_path(), *folders))
    return result


def _of_image(path: Path, arguments: list[str]) -> list[str]:
    from osvhpc.composer.elf import elf_file
    from osvhpc.composer.image import boot_script, image_reader

    with image_reader.opened(path) as image:

        def has(word: str) -> bool:
            name, folders = image.record.provides.get(word, word), image.record.defaults["PATH"]
            program = boot_script.find_program(image.tree, name, folders)
            return bool(program and image.read(program, len(elf_file.MAGIC)) == elf_file.MAGIC)

        return _offer(arguments, has)


def _is_stored(word: str) -> bool:
    if not word[:1].isalpha() or "/" in word or shutil.which(word) or os.path.isfile(word):
        return False
    from osvhpc.packages.store import package_store

    return bool(package_store.providers(word))


def admit(chosen: Settings, vm: list[str], arguments: list[str]) -> tuple[list[str], list[str]]:
    """The `--vm` flags and mpirun's arguments, as they must be. It may add to PATH."""
    if chosen.vm.img:
        from osvhpc.guests import abilities
        from osvhpc.guests.osv import image_guest

        if path := image_guest.named(chosen):
            flags = [] if chosen.vm.distro else [abilities.COMPOSED]
            return [*vm, *flags], _of_image(path, arguments)
    elif os.path.isdir(os.path.join(places.store(), "packages")):
        return vm, _offer(arguments, _is_stored)
    return vm, arguments
