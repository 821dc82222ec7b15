"""OpenFOAM's own tutorials, made ready for a short run."""

from __future__ import annotations

import gzip
import os
import re
import shutil
import subprocess
from pathlib import Path

from osvhpc.core import tools
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion

TUTORIALS = {
    "simpleFoam": "incompressible/simpleFoam/pitzDaily",
    "icoFoam": "incompressible/icoFoam/cavity/cavity",
    "pimpleFoam": "incompressible/pimpleFoam/RAS/TJunction",
    "rhoSimpleFoam": "compressible/rhoSimpleFoam/squareBend",
}
_COARSER = {"rhoSimpleFoam": 2}  # its 112,000 cells take minutes under emulation
_DEBIAN_PROJECT = "/usr/share/openfoam"
_DEBIAN_TUTORIALS = "/usr/share/doc/openfoam-examples/examples"
_CELLS = re.compile(r"(hex\s*\([^)]*\)[\s\w]*\()([\d\s]+)")
_HEADER = "FoamFile { version 2.0; format ascii; class dictionary; object decomposeParDict; }"


def tutorial(solver: str) -> Path:
    """Raises OsvhpcError unless the solver and its tutorial are both installed."""
    if solver not in TUTORIALS:
        raise UsageError(f"no tutorial is known for {solver}", suggestion(solver, [*TUTORIALS]))
    tools.find(solver, "openfoam")
    for root in filter(None, (os.environ.get("FOAM_TUTORIALS"), _DEBIAN_TUTORIALS)):
        if (path := Path(root, TUTORIALS[solver])).is_dir():
            return path
    raise OsvhpcError(
        f"OpenFOAM's tutorial {TUTORIALS[solver]} was not found",
        "install the tutorials (Debian: openfoam-examples), or set FOAM_TUTORIALS",
    )


def _copy(source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for packed in folder.glob("system/*.gz"):  # Debian compresses the larger files
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()


def _coarsen(mesh: Path, factor: int) -> None:
    def fewer(match: re.Match[str]) -> str:
        return match[1] + " ".join(str(max(int(n) // factor, 1)) for n in match[2].split())

    mesh.write_text(_CELLS.sub(fewer, mesh.read_text()))


def _shorten(control: Path, steps: int) -> None:
    """A later entry overrides an earlier one."""
    text = control.read_text()
    step = re.search(r"^deltaT\s+([-+.\de]+);", text, re.MULTILINE)
    if not step:
        raise OsvhpcError(f"{control} gives no deltaT", "use an unchanged tutorial")
    control.write_text(
        f"{text}\n#remove functions\nadjustTimeStep no; endTime {steps * float(step[1]):.12g};\n"
        f"writeControl timeStep; writeInterval {steps}; writeFormat binary;\n"
    )


def prepare(solver: str, folder: Path, ranks: int, steps: int) -> dict[str, str]:
    """Makes FOLDER a meshed case that writes binary fields at the last of STEPS steps, and gives
    the variables that the solver needs. A case for one rank is left whole, and must be run
    without `-parallel`."""
    _copy(tutorial(solver), folder)
    if solver in _COARSER:
        _coarsen(folder / "system/blockMeshDict", _COARSER[solver])
    _shorten(folder / "system/controlDict", steps)
    (folder / "system/decomposeParDict").write_text(
        f"{_HEADER}\nnumberOfSubdomains {ranks}; method simple; coeffs {{ n ({ranks} 1 1); }}\n"
    )
    needed = {"WM_PROJECT_DIR": os.environ.get("WM_PROJECT_DIR", _DEBIAN_PROJECT)}
    env = {**os.environ, **needed, "PWD": os.path.abspath(folder)}
    for tool in ("blockMesh", "decomposePar") if ranks > 1 else ("blockMesh",):
        words = [tools.find(tool, "openfoam")]
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True)
        if done.returncode:
            lines = os.fsdecode(done.stderr or done.stdout).strip().splitlines()
            raise tools.ToolError(
                f"{tool} failed: " + "\n  ".join(lines[-8:]),
                "load OpenFOAM's environment, or check WM_PROJECT_DIR",
            )
    return needed
