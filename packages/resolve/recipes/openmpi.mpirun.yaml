name: openmpi.mpirun
title: Open MPI's launcher, for ranks in its own guest
install: install Open MPI (Debian's openmpi-bin, RHEL's openmpi), or load its module
historic_programs: [/usr/bin/mpirun]
require: ["openmpi =={version}"]
search: ["{MPI_BIN}", "{MPI_LIB}", "{MPI_HOME}/lib", /usr/lib64/openmpi/lib]
programs: [orterun]
libraries: ["libopen-rte.so.[0-9]*"]
plugins:
  - "{libdir}/openmpi/lib/openmpi3/mca_*.so"  # Debian's layout
  - "{libdir}/openmpi/mca_*.so"
# Those for hardware that a guest lacks, for other nodes, and for OpenSHMEM.
without:
  ["*_ucx.so", "*_uct.so", "*_ofi.so", "*_openib.so", "*_psm*.so", "*_usnic.so", "*_hcoll.so", "*cuda.so",
   "*_slurm.so", "*_rsh.so", "mca_mtl_*", "mca_spml_*", "mca_sshmem_*", "mca_scoll_*", "mca_memheap_*",
   "mca_atomic_*"]
links:
  /usr/bin/mpirun: "{path}"
