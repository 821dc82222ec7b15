"""`osvhpc run`."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
from pathlib import Path

import click

from osvhpc.batch.sizing import MOST_VCPUS
from osvhpc.cli.compose import notify, set_names, variables
from osvhpc.core.config import limits, scope, settings
from osvhpc.core.config.options import Settings
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import UsageError
from osvhpc.guests import abilities, boot_disks, layout
from osvhpc.guests.osv import image_run
from osvhpc.guests.plan import GuestRequest, Place
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import accel, qemu
from osvhpc.vm.spec import MachineSpec

_USUAL_RAM = 2048 * MIB


class _OptionsAroundImage(click.Command):
    """Our options may come before or after IMAGE. All after the command's first word is its own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at] != "--":
            at += 1 if "=" in args[at] else 2
        image, rest = args[at : at + 1], args[at + 1 :]
        ours = args[:at]
        while image != ["--"] and rest and rest[0].startswith("-"):
            if (word := rest.pop(0)) == "--":
                break
            ours += [word, *([rest.pop(0)] if rest and "=" not in word else [])]
        return super().parse_args(ctx, [*ours, *image, *rest])


def _request(chosen: Settings, folder: Path) -> GuestRequest:
    program = os.path.abspath(qemu.find_qemu(chosen.qemu))
    accelerator, notice = accel.choose(program, chosen.accel)
    if notice:
        notify(notice)
    ram = chosen.vm.ram or limits.clamp(chosen, "ram", _USUAL_RAM)
    vcpus = chosen.vm.vcpus or limits.clamp(chosen, "vcpus", 1)
    if vcpus > MOST_VCPUS:
        raise UsageError(f"a guest cannot have {vcpus} vCPUs", f"give {MOST_VCPUS} or fewer")
    machine = MachineSpec(program, accelerator, vcpus, ram, REST_PORT + 1)
    return GuestRequest(
        (), chosen, layout.Layout(vcpus, (), False), machine, Place("osvhpc"), folder, notify
    )


@click.command("run", cls=_OptionsAroundImage, context_settings={"allow_interspersed_args": False})
@click.argument("image")
@click.argument("words", metavar="[COMMAND]...", nargs=-1)
@click.option("--boot", multiple=True, metavar="SET", help="One of the image's sets to run.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Wins over the image's value.")
@click.option("--vm", multiple=True, metavar="KEY=VALUE,...", help="ram, vcpus or metadata.")
def command(
    image: str,
    words: tuple[str, ...],
    boot: tuple[str, ...],
    env: tuple[str, ...],
    vm: tuple[str, ...],
) -> None:
    """Boot IMAGE and run its boot line, or COMMAND, with this shell's streams and exit status."""
    chosen = abilities.vet(settings.load(None, vm), scope.RUN, notify)
    limits.require_host(chosen.site, socket.gethostname())
    for notice in chosen.notices:
        notify(notice)
    pool = chosen.cloud.image_pool
    path = (
        boot_disks.find(image, pool)
        if pool and "/" not in image and not os.path.exists(image)
        else Path(image)
    )
    invocation = image_run.Invocation(words, set_names(boot), variables(env))
    logging.disable()
    with contextlib.closing(RunFolder()) as run_folder:
        status = image_run.run(_request(chosen, run_folder.folder), path, invocation)
    sys.exit(status)
