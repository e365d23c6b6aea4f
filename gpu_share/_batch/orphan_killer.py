"""Stopping jobs, also when the batch itself is killed.

Each job leads a session of its own. The orphan killer is a helper that is told which sessions are running, and
stops them when its input ends. Otherwise `--resume` could start a job beside its own remains.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence

from gpu_share._os import detached, proc
from gpu_share._os.tree import Tree

GRACE_SECONDS = 10


class OrphanKiller:
    """The batch's end of the helper, which keeps the descriptors in `hold` open while it lives."""

    def __init__(self, hold: Sequence[int] = ()) -> None:
        reading, self._pipe = os.pipe()
        try:
            detached.start(detached.ORPHAN_KILLER, __name__, stdin=reading, descriptors=hold)
        finally:
            os.close(reading)

    def watch(self, leader: int) -> None:
        """A job has started."""
        self._tell(leader)

    def forget(self, leader: int) -> None:
        """A job has ended."""
        self._tell(-leader)

    def close(self) -> None:
        """End the helper, and with it the jobs not forgotten."""
        os.close(self._pipe)

    def _tell(self, number: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, b"%d\n" % number)


def stop(leaders: Collection[int], first: int, impatient: Callable[[], bool] = lambda: False) -> None:
    """Send the jobs a signal, let them clean up, and kill what is left."""
    if not leaders:
        return
    tree = Tree(lambda process: process.session in leaders)
    tree.refresh()
    for leader in leaders:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, first)
    deadline, asked = time.monotonic() + GRACE_SECONDS, False
    while not tree.is_empty() and time.monotonic() < deadline and not impatient():
        # A shell's background commands ignore Ctrl-C, and other process groups did not get it.
        if not asked and not any(pid in leaders for pid in tree.members):
            tree.send(
                signal.SIGTERM, lambda process: first != signal.SIGTERM or _group(process) not in leaders
            )
            asked = True
        time.sleep(0.05)
        tree.refresh()
    tree.kill()


def _group(process: proc.Process) -> int:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return 0


def main() -> None:
    leaders = set()
    for number in map(int, sys.stdin.buffer):
        if number > 0:
            leaders.add(number)
        else:
            leaders.discard(-number)
    stop(leaders, signal.SIGTERM)
