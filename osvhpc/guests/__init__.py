"""The kinds of guest. No code outside this package branches on the kind."""
