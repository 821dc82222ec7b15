"""What every test shares: no internet, and none of the user's or the site's settings."""

import os

import hypothesis
import pytest

from tests import guests, osv_record  # guests finds the user's store, which must come first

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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed or (report.passed and report.when == "call"):
        for value in item.funcargs.values():
            if isinstance(value, guests.Kind):
                osv_record.note_outcome(value, report.outcome)
    return report
