name: glibc
title: The dynamic loader, and the C and C++ run-time libraries
install: use a host with the GNU C library
libraries: [libc.so.6, libm.so.6]
optional_libraries:
  - libdl.so.2
  - libpthread.so.0
  - librt.so.1
  - libutil.so.1
  - libmvec.so.1
  - libresolv.so.2
  - libstdc++.so.6
  # glibc loads these by name: to look up hosts and users, and to cancel a thread.
  - libnss_files.so.2
  - libnss_dns.so.2
  - libgcc_s.so.1
version:
  - file: "{library}"
    find: 'release version ([0-9]+(?:\.[0-9]+)+)'
files: [/lib64/ld-linux-x86-64.so.2]
