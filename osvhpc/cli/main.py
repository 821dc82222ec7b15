"""The `osvhpc` command. `mpirun` and `exec` are on every job's path, so they skip click."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from osvhpc.core.errors import OsvhpcError, from_os_error


def _dispatch(arguments: list[str], shim_name: str | None) -> None:
    if shim_name == "srun":
        from mpirun_shim import srun

        srun.run(arguments)
    if shim_name or arguments[:1] in (["mpirun"], ["exec"]):
        from osvhpc.cli import launch

        if shim_name:
            launch.mpirun(shim_name, None, [], arguments)
        elif launch.run(arguments[0], arguments[1:]):
            return
    from osvhpc.cli.verbs import osvhpc

    osvhpc(arguments, prog_name="osvhpc")


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Turns an error into its words and its exit status."""
    try:
        try:
            yield
        except BrokenPipeError:
            os._exit(141)
        except OSError as error:
            raise from_os_error(error) from None
    except OsvhpcError as error:
        sys.stderr.write(error.render())
        sys.exit(error.status)
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    with guarded():
        _dispatch(sys.argv[1:], None)


def shim(name: str) -> None:
    """The shims' scripts call this."""
    with guarded():
        _dispatch(sys.argv[1:], name)
