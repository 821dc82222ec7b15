"""Linux guests that boot a cloud image."""
