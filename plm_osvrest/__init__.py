"""Starting and steering programs in a guest through OSv's REST API."""
