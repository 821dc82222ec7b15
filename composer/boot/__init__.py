"""What a guest with the host's software boots from."""
