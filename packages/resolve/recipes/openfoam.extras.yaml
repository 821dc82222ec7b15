name: openfoam.extras
title: Libraries that fewer OpenFOAM cases load, for moving meshes, particles and waves
install: install OpenFOAM (Debian's openfoam, or its makers' RPM), or source its etc/bashrc
require: ["openfoam.core =={version}"]
search: ["{FOAM_LIBBIN}/{FOAM_MPI}", "{FOAM_LIBBIN}"]
libraries: [libfvMotionSolvers.so]
optional_libraries:
  - libatmosphericModels.so
  - libgenericPatchFields.so
  - libinitialisationFunctionObjects.so
  - libinterfaceTrackingFvMesh.so
  - liblagrangianFunctionObjects.so
  - liblumpedPointMotion.so
  - liboverset.so
  - librandomProcessesFunctionObjects.so
  - librigidBodyMeshMotion.so
  - libsemiPermeableBaffle.so
  - libsixDoFRigidBodyMotion.so
  - libsixDoFRigidBodyState.so
  - libthermalBaffleModels.so
  - libtopoChangerFvMesh.so
  - libturbulenceModelSchemes.so
  - libwaveModels.so
