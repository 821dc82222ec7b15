"""From a program to a guest's disk. Import as osvhpc.composer."""
