import functools

import pytest

from tests.runtime import build, scripts, targets


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """Gives the sanitized runtime of a kind of guest."""
    return functools.cache(lambda kind: build.Runtime(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def on_runtime(runtime):
    sources = ("script.c", "on_runtime.c", "fake_osv.c", "fake_proxy.c")
    return runtime("osv").link(*sources)


@pytest.fixture(scope="session")
def as_on_linux(runtime, on_runtime):
    """Runs a script on Linux and on the runtime, requires the same lines, and gives them."""
    on_linux = runtime("osv").link("script.c", "on_linux.c")
    return functools.partial(scripts.compare, on_linux, on_runtime)


@pytest.fixture(scope="session")
def parse(runtime):
    """Gives inputs to a fuzz target, and returns its description of each."""

    @functools.cache
    def program(name):
        target = targets.TARGETS[name]
        return target.link(runtime(target.guest))

    return lambda name, *inputs: targets.descriptions(program(name), inputs)
