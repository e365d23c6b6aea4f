import os

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["rig.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    # A developer's own caps must not reach the processes that the tests start.
    for name in [name for name in os.environ if name.lstrip("_").upper().startswith("GPU_SHARE_")]:
        del os.environ[name]


def pytest_sessionfinish(session):
    """Every selected test must run: a missing framework or tool fails the run instead of shrinking it."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (skipped := reporter.stats.get("skipped")):
        reporter.write_line(f"\n{len(skipped)} selected tests were skipped, which fails the run", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
