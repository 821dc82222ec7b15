name: openmpi
title: Open MPI
install: install Open MPI (Debian's openmpi-bin, RHEL's openmpi), or load its module
historic: [ompi-1.10, ompi, osv.openmpi]
require: ["glibc >={version}"]
search: ["{MPI_LIB}", "{MPI_HOME}/lib", /usr/lib64/openmpi/lib]
libraries: ["libmpi.so.[0-9]*"]
optional_libraries:
  - "libmpi_cxx.so.[0-9]*"
  - "libmpi_mpifh.so.[0-9]*"
  - "libmpi_usempi*.so.[0-9]*"
  - "libmpi_usempif08.so.[0-9]*"
version:
  - file: "{library}"
    find: 'Open MPI [^\x00]*ident: ([0-9][0-9a-z.]*)'
  - file: "{library}"
    find: '\x00v([0-9]+\.[0-9]+\.[0-9][0-9a-z]*)\x00'
  - file: "{libdir}/pkgconfig/ompi.pc"
    find: 'Version: (\S+)'
files:
  - "{prefix}/share/openmpi/help-*.txt"
  - "{prefix}/share/openmpi/amca-param-sets"
  - "{prefix}/share/pmix/help-*.txt"
  - "{prefix}/etc/openmpi-*"
  - "{prefix}/etc/pmix-mca-params.conf"
  - "{libdir}/pmix2/share"
  - /etc/openmpi
  - /etc/openmpi-x86_64
