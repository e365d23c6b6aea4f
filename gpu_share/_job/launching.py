"""A launcher's part: starting a command as a shell would, and ending as it did."""

import contextlib
import errno
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpu_share._log import log
from gpu_share._sizes import KIB

# As in a shell.
NOT_EXECUTABLE, NOT_FOUND = 126, 127


def find_fault(program: str) -> tuple[int, str] | None:
    """The status and the message for a program that cannot start. Better known before a long wait."""
    if shutil.which(program):
        return None
    if os.sep in program and os.path.exists(program):
        return NOT_EXECUTABLE, f"{program!r} is not an executable file; chmod +x it, or name its interpreter"
    return NOT_FOUND, f"{program!r}: command not found{_likely_cause(program)}"


def _likely_cause(program: str) -> str:
    if os.path.isfile(program):
        return f"; for the file in this folder write ./{program}, or name its interpreter"
    if " " in program:
        return "; no shell is used, so give each word as an argument of its own"
    return "; no shell is used, so put `env` before a variable" if "=" in program else ""


def replace_with(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Become the job."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        status, message = why_not_started(command[0], error)
        log.error("%s", message)
        os._exit(status)


def why_not_started(program: str, error: OSError) -> tuple[int, str]:
    """The status and the message for a program that `find_fault` had passed."""
    cure = "; check its #! line" if error.errno in (errno.ENOENT, errno.ENOEXEC) else ""
    status = NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
    return status, f"{program!r} cannot be started: {error.strerror}{cure}"


def exit_like(status: int) -> NoReturn:
    """End with the job's status, or by its signal: a shell stops a loop only for a death by Ctrl-C."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours must not overwrite the job's core file
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # A container's first process survives its own signal. Nothing is left that needs Python's slow exit.
    os._exit(128 - status if status < 0 else status)


def peak_of_children(kibibytes: int | None = None) -> int:
    """The most RAM that one of our ended descendants had, by default of all; 0 if it cannot be told.

    A child starts with the peak of whoever started it.
    """
    import resource

    most = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss if kibibytes is None else kibibytes
    return most * KIB if most > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss else 0


def reap(child: int) -> int | None:
    """The job's status if it has ended. The orphans that we have adopted are reaped too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None
