from tests.batch.fixtures import *  # noqa: F403
