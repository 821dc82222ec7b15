"""What users store with osvhpc, and where it comes from. Import as osvhpc.packages."""
