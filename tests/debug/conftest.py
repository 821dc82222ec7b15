from tests.guests import *  # noqa: F403
