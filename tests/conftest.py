import os
import signal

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
    # Nor must the signals that nohup or a shell's `&` have us ignore, since tests send them.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def pytest_sessionfinish(session):
    """Every selected test must run: a missing framework or tool fails the run instead of shrinking it."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (skipped := reporter.stats.get("skipped")):
        reporter.write_line(f"\n{len(skipped)} selected tests were skipped, which fails the run", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
