"""A RAM limit for a process and all its descendants.

A watcher process counts the job's memory and ends the job when it passes the limit. Where a cgroup v2 is
delegated to us the kernel holds the limit too, which leaves no overshoot. No resource limit can do this:
RLIMIT_AS stops CUDA from starting, and RLIMIT_RSS does nothing.
"""

import os
import sys
import threading
from dataclasses import dataclass
from typing import Literal

from gpu_share._errors import NotEnforcedError
from gpu_share._host_memory.hierarchy import container_limit
from gpu_share._sizes import mib

__all__ = ["HostLimit", "container_limit", "limit_this_process"]

_starting = threading.RLock()


@dataclass(frozen=True)
class HostLimit:
    """The limit in force, what enforces it, and the limit that the container has anyway, lower or not."""

    size: int
    mechanism: Literal["cgroup", "watcher"]
    container_limit: int | None


def limit_this_process(size: int, *, launcher: int | None = None) -> HostLimit:
    """Bound this process and its descendants, across exec, to `size` bytes together.

    Inside a job whose limit is `size` or lower nothing new starts, and that limit is returned.
    The job is recorded in `os.environ`, so build a child's environment after this call.
    `launcher` is a parent of ours that stays beside the job, outside its limit.
    """
    try:
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        from gpu_share._host_memory import job

        with _starting:
            current = job.inherited(os.environ)
            if current is None or current.size > size:
                current = job.start(size, launcher)
    except OSError as error:
        raise NotEnforcedError(
            f"the host memory limit of {mib(size)} cannot be enforced: {error}. Let the container or the "
            "scheduler limit RAM (docker run --memory, sbatch --mem), and unset GPU_SHARE_HOST_MEMORY_LIMIT."
        ) from error
    return HostLimit(current.size, "cgroup" if current.in_cgroup else "watcher", container_limit())
