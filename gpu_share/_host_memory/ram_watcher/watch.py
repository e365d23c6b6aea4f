"""Holding one job's RAM against its limit, as often as a small share of a core allows."""

import contextlib
import os
import time

from gpu_share._host_memory.limit import RamLimit
from gpu_share._host_memory.ram_watcher.job_cgroup import WATCHER_SUFFIX, JobCgroup, enter
from gpu_share._host_memory.ram_watcher.meter import RamMeter
from gpu_share._host_memory.ram_watcher.ownership import Ownership
from gpu_share._host_memory.ram_watcher.shared_meter import SharedMeter
from gpu_share._os.tree import Tree

_MIB = 1 << 20
_FAST_ALLOCATOR = 16 << 30  # bytes a second
_SHORTEST, _LONGEST = 0.01, 0.25
_SLOWEST = 1.0  # even a job of thousands of processes is looked at this often
_LOOKING_SHARE = 0.006  # of one core


def pause(headroom: int, cost: float) -> float:
    """Seconds until the next look: before a fast allocator reaches the limit, if the CPU budget allows."""
    wanted = min(max(headroom / _FAST_ALLOCATOR, _SHORTEST), _LONGEST)
    return min(max(wanted, cost / _LOOKING_SHARE), _SLOWEST)


class RamWatch:
    """Call `look` whenever `due` has come, and once more when the job's first process has ended."""

    def __init__(self, limit: RamLimit, tree: Tree) -> None:
        self.due = time.monotonic()
        #: The bytes that the job had when it passed its limit, and so must be ended. It is 0 until then.
        self.fatal_use = 0
        self.tree, self._limit_text = tree, f"{limit.size / _MIB:,.1f}".removesuffix(".0")
        self._meter = RamMeter(limit.size, SharedMeter(Ownership(tree)))
        self._group = JobCgroup(limit.cgroup, restores_parent=limit.restores_parent) if limit.cgroup else None
        self._may_warn = self._group is None  # a cgroup holds what we cannot count
        self._cost = 0.0
        if self._group:  # a supervisor that a member has started would be killed together with the job
            with contextlib.suppress(OSError):
                enter(limit.cgroup + WATCHER_SUFFIX, os.getpid())

    def look(self) -> str | None:
        """A line for the job's stderr, if there is anything to say."""
        began, counting = time.process_time(), self._meter.counting_time
        self.tree.refresh()
        fatal = self._group.fatal_use() if self._group and not self.tree.root_is_running else None
        if use := fatal or self._meter.excess_use(self.tree.members):
            self.fatal_use = use
            return (
                f"this program and its children used {-(-use // _MIB):,} MiB of RAM, "
                f"{'which reached' if fatal else 'which is over'} the host memory limit of {self._limit_text} MiB, "
                "so they are ended (status 137). Raise GPU_SHARE_HOST_MEMORY_LIMIT or --host-memory, or use less."
            )
        uncounted = self._meter.uncounted_excess() if self._may_warn else None
        spent = time.process_time() - began - (self._meter.counting_time - counting)
        self._cost += (spent - self._cost) / 8
        self.due = time.monotonic() + pause(self._meter.headroom, self._cost)
        if not uncounted:
            return None
        self._may_warn = False
        return (
            f"this program and its children may be over the host memory limit of {self._limit_text} MiB: "
            f"so far up to {-(-uncounted // _MIB):,} MiB of shared memory is not counted, because it cannot be "
            "measured or may be another program's. A container's or scheduler's limit would hold it "
            "(docker run --memory, sbatch --mem)."
        )

    def close(self) -> None:
        if self._group:
            self._group.remove()
