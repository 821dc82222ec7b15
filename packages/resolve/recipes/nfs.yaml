name: nfs
title: NFS client (libnfs)
install: install libnfs 4 or 5 (Debian's libnfs13 or libnfs14, or an RPM named libnfs)
historic: [osv.nfs]
require: ["glibc >={version}"]
features: [nfs]
libraries: ["libnfs.so.[0-9]*"]
# The library does not hold its version. Failing all else, that of its interface is taken.
version:
  - file: "{libdir}/pkgconfig/libnfs.pc"
    find: 'Version: (\S+)'
  - file: /var/lib/dpkg/status
    find: 'Package: libnfs[0-9]+\nStatus: install ok installed\n(?:.+\n)*?Version: (?:[0-9]+:)?([0-9.]+)'
  - file: "{library}"
    find: 'libnfs\.so\.([0-9.]+)'
# The historic package had this set, and others name it as their base.
sets:
  mount-nfs:
    bootcmd: /tools/mount-nfs.so nfs://$NFS_ENDPOINT $NFS_MOUNT
