"""A seeded fuzzer that plays a hostile guest to the real, sandboxed proxy.

`calls` makes up the requests, `dummies` is the outside that they must not reach, and `session`
plays them, by the port and by a `ring`. `jail` starts all that where even a proxy with no checks
could harm only the dummies.
"""
