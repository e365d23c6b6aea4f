"""The watcher's loop, and its pace."""

import contextlib
import os
import select
import time

from . import ending, proc
from .job_cgroup import JobCgroup
from .meter import Meter
from .tree import Tree

_FAST_ALLOCATOR = 16 << 30  # bytes a second
_SHORTEST, _LONGEST = 0.01, 0.25
_SLOWEST = 1.0  # even a job of thousands of processes is looked at this often
_LOOKING_SHARE = 0.006  # of one core


def pause(headroom: int, cost: float) -> float:
    """Seconds until the next look: before a fast allocator reaches the limit, if the CPU budget allows."""
    wanted = min(max(headroom / _FAST_ALLOCATOR, _SHORTEST), _LONGEST)
    return min(max(wanted, cost / _LOOKING_SHARE), _SLOWEST)


def watch(tree: Tree, limit: int, group: JobCgroup | None) -> None:
    """Return when the job has ended, by itself or for passing its limit."""
    meter = Meter(limit)
    root_exit = _exit_notice(tree)
    have_stderr = True
    cost = 0.0
    while True:
        began, counting = time.process_time(), meter.counting_time
        select.select(root_exit, [], [], pause(meter.headroom, cost))
        tree.refresh()
        ended = tree.is_empty()
        fatal = group.fatal_use() if group and not tree.root_is_running else None
        use = fatal or meter.excess_use(tree.members)
        if use:
            ending.say(ending.message(use, limit, by_kernel=bool(fatal)), tree, have_stderr=have_stderr)
            _release_stderr()
            ending.end(tree)
        if use or ended:
            return
        if have_stderr and not tree.root_is_running:
            _release_stderr()
            root_exit, have_stderr = [], False
        spent = time.process_time() - began - (meter.counting_time - counting)
        cost += (spent - cost) / 8


def _exit_notice(tree: Tree) -> list[int]:
    """A descriptor that wakes us when the root exits. Before Linux 5.3 the next look finds out."""
    with contextlib.suppress(AttributeError, OSError):
        return [os.pidfd_open(proc.pid_of(tree.root))]
    return []


def _release_stderr() -> None:
    """Whoever reads the job's stderr to its end must not wait for us."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
