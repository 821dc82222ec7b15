"""Writers of file systems, archives and disks."""
