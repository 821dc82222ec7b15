"""`osvhpc job`."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from typing import TypeVar

import click

from osvhpc.batch import allocation
from osvhpc.core.config import scope, settings
from osvhpc.guests import abilities
from osvhpc.job.agent import persistent, prologue_agent
from osvhpc.job.leader import job_leader
from osvhpc.job.state import run_folders

F = TypeVar("F", bound=Callable[..., None])


def _guest_options(function: F) -> F:
    vm = click.option("--vm", multiple=True, metavar="KEY=VALUE,...", help="As for mpirun.")
    return click.option("--guest", metavar="auto|osv|linux", help="The kind of guest.")(
        vm(function)
    )


def _notify(text: str) -> None:
    click.echo(f"osvhpc: {text}", err=True)


def lead(
    words: list[str],
    guest: str | None,
    vm: list[str],
    nodes: str | None = None,
    name: str | None = None,
    *,
    submitted: bool = False,
) -> None:
    """A SUBMITTED job's settings were vetted by vsub, before its wait in the queue."""
    if not submitted:
        abilities.vet(settings.load(guest, vm), scope.JOB, _notify)
    given = allocation.detect(os.environ)
    if nodes:
        given = given._replace(hosts=allocation.hosts(nodes))
    logging.disable()
    job = job_leader.describe(given, words, name, guest, vm)
    sys.exit(job_leader.run(given, job, _notify))


@click.group("job")
def command() -> None:
    """Keep guests up for a whole script."""


@command.command(context_settings={"allow_interspersed_args": False})
@_guest_options
@click.option("--nodes", metavar="HOST:SLOTS,...", help="By default, the batch job's or this one.")
@click.option("--name", help="The job's name in listings and reports.")
@click.option("--submitted", is_flag=True, hidden=True)
@click.argument("words", metavar="COMMAND [ARGS]...", nargs=-1, required=True)
def run(
    guest: str | None,
    vm: tuple[str, ...],
    nodes: str | None,
    name: str | None,
    submitted: bool,
    words: tuple[str, ...],
) -> None:
    """Boot guests on every node, and run COMMAND with all its mpirun lines in them."""
    lead(list(words), guest, list(vm), nodes, name, submitted=submitted)


@command.command()
@_guest_options
@click.option("--id", "job", required=True, help="The batch job's id.")
@click.option("--nodes", required=True, metavar="HOST:SLOTS,...", help="All the job's nodes.")
@click.option("--cpus", metavar="HOST:CPUS,...", help="Its CPUs, where they outnumber its slots.")
def boot(guest: str | None, vm: tuple[str, ...], job: str, nodes: str, cpus: str | None) -> None:
    """For a prologue: start this node's guests ahead of the job's script."""
    given = allocation.Allocation("prologue", job, allocation.hosts(nodes))
    described = job_leader.describe(given, ["true"], None, guest, list(vm))
    prologue_agent.start(described._replace(cpus=dict(allocation.hosts(cpus)) if cpus else None))


@command.command()
@click.argument("job")
def stop(job: str) -> None:
    """For an epilogue: end this node's guests of JOB, and remove what they left."""
    persistent.stop(job)
    run_folders.sweep()
