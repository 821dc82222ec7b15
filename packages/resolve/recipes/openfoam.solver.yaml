# One package for each OpenFOAM program of the host: openfoam.simplefoam, openfoam.blockmesh, ...
name: openfoam.{program}
title: OpenFOAM's {command}
install: check the solver's name; install OpenFOAM (Debian's openfoam, or its makers' RPM), or source its etc/bashrc
historic: ["openfoam.{program}-2.4.0"]
historic_programs: ["/usr/bin/{program}.so"]
require: ["openfoam.core =={version}"]
program_needs: libOpenFOAM.so
search: ["{FOAM_APPBIN}", "{FOAM_LIBBIN}/{FOAM_MPI}", "{FOAM_LIBBIN}"]
links:
  /usr/bin/{command}.so: "{path}"  # its name in the historic packages
sets:
  "{command}":
    bootcmd: "{path} -case $FOAM_CASE_DIR $FOAM_ARGS"
    env:
      FOAM_CASE_DIR: /case
      FOAM_ARGS:
default_set: "{command}"
