"""QEMU: its arguments, its process and its accelerator."""
