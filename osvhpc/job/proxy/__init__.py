"""The processes that make a guest's calls on the host. To a launcher, one of them is the rank."""
