"""Ranks solve a system, add up their results, store them, and start children in two ways."""

import multiprocessing
import subprocess
import sys

import h5py
import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
matrix = numpy.random.default_rng(world.rank).random((40, 40)) + 40 * numpy.eye(40)
total = numpy.empty(40)
world.Allreduce(numpy.linalg.solve(matrix, numpy.ones(40)), total)
with h5py.File(name := f"rank-{world.rank}.h5", "w") as file:
    file.create_dataset("total", data=total, compression="gzip")
with h5py.File(name) as file:
    stored = file["total"][:].sum()
child = subprocess.run(["tr", "a-z", "A-Z"], input="a child", text=True, capture_output=True)
with multiprocessing.get_context("fork").Pool(2) as pool:
    squares = pool.starmap(pow, [(n, 2) for n in range(5)])
sys.stdout.write(f"{world.rank} {stored:.10g} {child.stdout} {squares}\n")
