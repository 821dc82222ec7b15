"""Starting and controlling programs in a guest through OSv's REST API."""
