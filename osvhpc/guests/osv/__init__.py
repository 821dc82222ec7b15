"""OSv guests, with the host's software or a composed image."""
