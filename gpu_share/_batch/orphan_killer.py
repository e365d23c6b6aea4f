"""Stopping jobs, also when the batch itself is killed.

Each job leads a session of its own. Run as a program, this is the sentinel: it is told which sessions are
running, and stops them when its input ends. Otherwise `--resume` could start a job beside its own remains.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

GRACE_SECONDS = 10
_DYING_SECONDS = 5


class OrphanKiller:
    """The batch's end of the sentinel, which keeps the descriptors in `hold` open while it lives."""

    def __init__(self, environ: Mapping[str, str], hold: Sequence[int] = ()) -> None:
        import subprocess

        reading, self._pipe = os.pipe()
        try:
            subprocess.run(
                [sys.executable, "-m", __name__],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={key: value for key, value in environ.items() if "GPU_SHARE_" not in key.upper()},
                pass_fds=hold,
                start_new_session=True,
                check=False,
            )
        finally:
            os.close(reading)

    def watch(self, leader: int) -> None:
        """A job has started."""
        self._tell(leader)

    def forget(self, leader: int) -> None:
        """A job has ended."""
        self._tell(-leader)

    def close(self) -> None:
        """End the sentinel, and with it the jobs not forgotten."""
        os.close(self._pipe)

    def _tell(self, number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, b"%d\n" % number)


def stop(leaders: Collection[int], first: int, impatient: Callable[[], bool] = lambda: False) -> None:
    """Send the jobs a signal, let them clean up, and kill what is left."""
    if not leaders:
        return
    known = _members(leaders, set())
    for leader in leaders:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, first)
    deadline, asked = time.monotonic() + GRACE_SECONDS, False
    while (known := _members(leaders, known)) and time.monotonic() < deadline and not impatient():
        # A shell's background commands ignore Ctrl-C, and other process groups did not get it.
        if not asked and not any(process.pid in leaders for process in known):
            _send(
                [p for p in known if first != signal.SIGTERM or _group(p.pid) not in leaders], signal.SIGTERM
            )
            asked = True
        time.sleep(0.05)
    deadline = time.monotonic() + _DYING_SECONDS
    while (known := _members(leaders, known)) and time.monotonic() < deadline:
        _send(known, signal.SIGKILL)
        time.sleep(0.02)


def _members(leaders: Collection[int], known: "set[psutil.Process]") -> "set[psutil.Process]":
    """The living processes of these sessions, those known from before, and the descendants of either."""
    import psutil

    found, children = [], dict[int, list[psutil.Process]]()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                if process in known or os.getsid(pid) in leaders:
                    found.append(process)
                else:
                    children.setdefault(process.ppid(), []).append(process)
    for process in found:
        found.extend(children.pop(process.pid, ()))
    return set(found)


def _group(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except OSError:
        return 0


def _send(processes: "Collection[psutil.Process]", number: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _stand_watch() -> None:
    leaders = set()
    for number in map(int, sys.stdin.buffer):
        if number > 0:
            leaders.add(number)
        else:
            leaders.discard(-number)
    stop(leaders, signal.SIGTERM)


# Forks away, since Ray kills the children of a worker that it ends.
if __name__ == "__main__" and os.fork() == 0:
    _stand_watch()
