"""The launcher: starts a job with our own stdin, terminal and descriptors, and ends as the job does."""

import contextlib
import errno
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpu_share._errors import GpuShareError
from gpu_share._ledger import Reservation
from gpu_share._log import log

# As in a shell.
NOT_EXECUTABLE, NOT_FOUND = 126, 127

_RELAYED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH", "CONT")
_FROM_KERNEL = 0x80
_PUBLISH_SECONDS = 1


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
        cure = "; check its #! line" if error.errno in (errno.ENOENT, errno.ENOEXEC) else ""
        log.error("%r cannot be started: %s%s", command[0], error.strerror, cure)
        os._exit(NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE)


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    reservation: Reservation | None,
    host_memory: int | None,
) -> int:
    """Run the job to its end. Returns its exit status, or minus the signal that ended it.

    The relayed signals stay blocked, so that a late one cannot change how we end: follow with `exit_like`.
    """
    awaited = {signal.SIGCHLD, *(signal.Signals[f"SIG{name}"] for name in _RELAYED)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, the kernel would discard the status
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.fork()
    if child == 0:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for descriptor in reservation.descriptors if reservation else ():
                os.set_inheritable(descriptor, True)
            replace_with(command, {**environment, **_limit_host_memory(host_memory)})
        except (GpuShareError, ValueError) as error:
            log.error("%s", error)
        finally:
            os._exit(1)
    if reservation:
        reservation.started(child)
    while (status := _reap(child)) is None:
        received = signal.sigtimedwait(awaited, _PUBLISH_SECONDS)
        if received is None and reservation:
            reservation.publish()
        elif received and _is_ours_alone(received, child):
            with contextlib.suppress(PermissionError):
                os.kill(child, received.si_signo)
    return 128 + signal.SIGKILL if host_memory and status == -signal.SIGKILL else status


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


def _limit_host_memory(size: int | None) -> dict[str, str]:
    """Done after the fork, so that the launcher's RAM does not count. Returns the job's new variables."""
    if size is None:
        return {}
    from gpu_share import _host_memory

    before = dict(os.environ)
    _host_memory.limit_this_process(size)
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def _reap(child: int) -> int | None:
    """The job's status if it has ended. As a container's first process we inherit orphans too."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _is_ours_alone(received: "signal.struct_siginfo", child: int) -> bool:
    """The terminal signals the whole process group, and a second Ctrl-C would cut a job's clean-up short."""
    if received.si_signo == signal.SIGCHLD or received.si_pid == child:
        return False
    if received.si_code != _FROM_KERNEL or os.getpgid(child) != os.getpgrp():
        return True
    # A hang-up goes to the session's leader alone.
    return received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
