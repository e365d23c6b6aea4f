"""The first process of a job with a RAM limit: it sets the limit on itself, then becomes the job's shell."""

import os
import signal
import sys

from gpu_share._errors import NotEnforcedError
from gpu_share._host_memory import limit_this_process

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The job's folder is taken off the path, since it may hold a `random.py`.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    f"from {__name__} import main; main(*sys.argv[2:])"
)


def prefix(size: int) -> tuple[str, ...]:
    """What to put before a command. -S skips our start-up hook, which would apply other settings."""
    return (sys.executable, "-S", "-c", _START, _HOME, str(size))


def main(size: str, *argv: str) -> None:
    """A job whose limit cannot be enforced fails, as under `run --host-memory`."""
    try:
        limit_this_process(int(size))
    except NotEnforcedError as error:
        sys.exit(f"gpu-share: {error}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(argv[0], argv)
