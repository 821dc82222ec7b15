"""What every test shares: no internet, and none of the user's or the site's settings."""

import os

import hypothesis

from tests import guests  # noqa: F401 (it finds the user's store, which must come first)

for name in [name for name in os.environ if name.startswith("OSVHPC_")]:
    if not name.startswith("OSVHPC_TEST_"):
        del os.environ[name]
os.environ |= {"OSVHPC_OFFLINE": "1", "OSVHPC_SITE_CONFIG": "/nonexistent/config.yaml"}

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
