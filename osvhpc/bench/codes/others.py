"""Other projects' programs, as a distribution installs them."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from functools import partial
from pathlib import Path

from osvhpc.bench import foam
from osvhpc.bench.codes.case import (
    RANKS,
    Case,
    Command,
    NotInstalledError,
    Output,
    Results,
    WrongError,
    installed,
)
from osvhpc.core import tools
from osvhpc.core.errors import OsvhpcError

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_MELT = "/usr/share/lammps/examples/melt/in.melt"
_FOAM_STEPS = 3
# HPC Challenge reads one value from each line, by its place.
_HPCC_INPUT = (
    *("title", "title", "unused", 8),
    *(1, 200, 1, 20),  # one matrix order, one block size
    *(0, 1, 1, RANKS, 16.0),  # one grid of ranks, and the bound on residuals
    *(1, 2, 1, 4, 1, 2, 1, 1, 1, 1, 1, 1, 2, 64, 0, 0, 1, 8),  # one variant of the solver
    *("separator", 0, 0, 0, 0),  # no further sizes to transpose
)
_WATER = """\
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spc.itp"
[ system ]
water
[ molecules ]
SOL 216
"""
_DYNAMICS = {
    "nsteps": 20,
    "dt": 0.001,
    "nstlog": 10,
    "nstcalcenergy": 10,
    "nstcomm": 10,
    "coulombtype": "PME",
    "rcoulomb": 0.7,
    "rvdw": 0.7,
}
_MOLECULE = """\
start water
permanent_dir .
scratch_dir .
memory total 200 mb
geometry
  O 0 0 0.12
  H 0 0.76 -0.47
  H 0 -0.76 -0.47
end
basis
  * library 6-31g
end
task scf energy
"""
_PSEUDOPOTENTIAL = Path("/usr/share/espresso/pseudo/Si.pz-vbc.UPF")
_CRYSTAL = f"""\
&control outdir='.', pseudo_dir='{_PSEUDOPOTENTIAL.parent}' /
&system ibrav=2, celldm(1)=10.26, nat=2, ntyp=1, ecutwfc=10 /
&electrons conv_thr=1e-9 /
ATOMIC_SPECIES
Si 28.085 {_PSEUDOPOTENTIAL.name}
ATOMIC_POSITIONS alat
Si 0 0 0
Si 0.25 0.25 0.25
K_POINTS automatic
2 2 2 1 1 1
"""
_ENERGIES = ("LJ (SR)", "Coulomb (SR)", "Coul. recip.", "Potential", "Kinetic En.")
_COLUMN = 15


def _hpcc(folder: Path) -> Command:
    (folder / "hpccinf.txt").write_text("".join(f"{value}\n" for value in _HPCC_INPUT))
    return Command((installed("hpcc", "hpcc"),), ONE_THREAD)


def read_hpcc(output: Output) -> Results:
    text = output.file("hpccoutf.txt").decode(errors="replace")
    summary = dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))
    if summary.get("Success") != "1" or "FAILED" in text:
        raise WrongError("its own verification failed")
    kept = re.compile(r"_(N|Errors)$|^CommWorldProcs$")
    verdicts = re.findall(r"PASSED|Solution Validates|\(passed\)", text)
    return {"checks passed": str(len(verdicts))} | {
        name: value for name, value in summary.items() if kept.search(name)
    }


def _netpipe(_: Path) -> Command:
    return Command((installed("NPopenmpi", "netpipe-openmpi"), "-i", "-n", "3", "-u", str(2**20)))


def read_netpipe(output: Output) -> Results:
    passed = output.stderr.count("check passed")
    if not passed or "check failed" in output.stderr:
        raise WrongError("its integrity check failed")
    return {"checks passed": str(passed), "sizes": " ".join(output.file("np.out").decode().split())}


def _lammps(folder: Path) -> Command:
    program = installed("lmp", "lammps")
    if not os.path.exists(_MELT):
        raise NotInstalledError("the melt example was not found (Debian: lammps-examples)")
    shutil.copyfile(_MELT, folder / "in.melt")
    return Command((program, "-in", "in.melt"), ONE_THREAD)


def read_lammps(output: Output) -> Results:
    table = re.search(r"^ *Step .*?\n(.*?)^Loop time", output.stdout, re.MULTILINE | re.DOTALL)
    rows = [line.split() for line in table[1].splitlines()] if table else []
    return {f"step {row[0]}": " ".join(row[1:]) for row in rows if row}


def _gromacs(folder: Path) -> Command:
    program = installed("gmx_mpi", "gromacs")
    water = Path(program).resolve().parents[1] / "share/gromacs/top/spc216.gro"
    if not water.exists():
        raise NotInstalledError(f"{water} was not found (Debian: gromacs-data)")
    (folder / "topol.top").write_text(_WATER)
    (folder / "grompp.mdp").write_text("".join(f"{k} = {v}\n" for k, v in _DYNAMICS.items()))
    tools.run([shutil.which("gmx") or program, "grompp", "-c", water], "gromacs", cwd=folder)
    return Command((program, "mdrun", "-ntomp", "1", "-reprod", "-pin", "off"), ONE_THREAD)


def read_gromacs(output: Output) -> Results:
    log = output.file("md.log").decode(errors="replace")
    results = {}
    for number, block in enumerate(re.findall(r"Energies \(kJ/mol\)\n(.*?)\n\n", log, re.DOTALL)):
        lines = block.splitlines()
        for head, values in zip(lines[::2], lines[1::2], strict=False):
            for place, value in enumerate(values.split()):
                if (name := head[place * _COLUMN :][:_COLUMN].strip()) in _ENERGIES:
                    results[f"{name} in table {number + 1}"] = float(value)
    return results


def _nwchem(folder: Path) -> Command:
    program = shutil.which("nwchem.openmpi") or installed("nwchem", "nwchem-openmpi")
    (folder / "water.nw").write_text(_MOLECULE)
    return Command((program, "water.nw"), ONE_THREAD)


def _espresso(folder: Path) -> Command:
    program = installed("pw.x", "quantum-espresso")
    if not _PSEUDOPOTENTIAL.exists():
        raise NotInstalledError(f"{_PSEUDOPOTENTIAL} was not found (Debian: quantum-espresso-data)")
    (folder / "silicon.in").write_text(_CRYSTAL)
    return Command((program, "-in", "silicon.in"), ONE_THREAD)


def read_energy(pattern: str, output: Output) -> Results:
    found = re.search(pattern, output.stdout, re.MULTILINE)
    return {"total energy": float(found[1])} if found else {}


def _foam(solver: str, folder: Path) -> Command:
    try:
        foam.tutorial(solver)
    except OsvhpcError as error:
        raise NotInstalledError(f"{error.message}; {error.hint}") from None
    return Command((solver, "-parallel"), foam.prepare(solver, folder, RANKS, _FOAM_STEPS))


def read_foam(output: Output) -> Results:
    """Every field of the last step, bit for bit."""
    return {
        str(path.relative_to(output.folder)): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in sorted(output.folder.glob("processor*/[0-9]*/*"))
        if path.is_file() and path.parent.name != "0"
    }


CASES = (
    Case("hpcc", _hpcc, read_hpcc),
    Case("netpipe", _netpipe, read_netpipe),
    Case("lammps", _lammps, read_lammps),
    # It starts from the CPU's estimate of 1/sqrt(x), whose last bits differ between CPUs.
    Case("gromacs", _gromacs, read_gromacs, tolerance=1e-4),
    Case("nwchem", _nwchem, partial(read_energy, r"Total SCF energy = +(\S+)"), tolerance=1e-9),
    Case(
        "espresso", _espresso, partial(read_energy, r"^! +total energy += +(\S+)"), tolerance=1e-9
    ),
    *(
        Case(solver, partial(_foam, solver), read_foam)
        for solver in ("icoFoam", "pimpleFoam", "rhoSimpleFoam")
    ),
)
