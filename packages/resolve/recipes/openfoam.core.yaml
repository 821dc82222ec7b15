name: openfoam.core
title: OpenFOAM's common libraries and settings
install: install OpenFOAM (Debian's openfoam, or its makers' RPM), or source its etc/bashrc
historic: [openfoam.core-2.4.0]
require: ["openmpi >={version}"]
search: ["{FOAM_LIBBIN}/{FOAM_MPI}", "{FOAM_LIBBIN}"]
libraries: [libOpenFOAM.so, libfiniteVolume.so, libmeshTools.so]
# Cases name these under `libs`, and OpenFOAM loads them with dlopen.
optional_libraries:
  - libfieldFunctionObjects.so
  - libforces.so
  - libsampling.so
  - libsolverFunctionObjects.so
  - libutilityFunctionObjects.so
folders:
  project:
    - "{WM_PROJECT_DIR}:etc/controlDict"
    - "{libdir}/../../..:etc/controlDict"
    - "{prefix}/share/openfoam:etc/controlDict"
    - "{prefix}:etc/controlDict"
version:
  - file: "{project}/etc/bashrc"
    find: '(?m)^\s*(?:export )?WM_PROJECT_VERSION="?v?([0-9A-Za-z.+_-]+)'
files: ["{project}/etc"]
without: [conda]  # there, etc/ is the whole environment's
links:
  /openfoam: "{project}"  # where the historic packages kept it
environment:
  WM_PROJECT_DIR: "{project}"
