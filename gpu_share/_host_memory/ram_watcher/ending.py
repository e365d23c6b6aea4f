"""Saying why a job ends, and ending it so that its status is 137."""

import contextlib
import os
import resource
import signal
import time

from gpu_share._os import proc
from gpu_share._os.tree import Tree

INIT_SIGNAL = signal.SIGRTMAX - 3
_MIB = 1 << 20


def message(use: int, limit: int, *, by_kernel: bool) -> bytes:
    """The job's last line."""
    limit_text = f"{limit / _MIB:,.1f}".removesuffix(".0")
    what = "which reached" if by_kernel else "which is over"
    return (
        f"gpu-share: this program and its children used {-(-use // _MIB):,} MiB of RAM, "
        f"{what} the host memory limit of {limit_text} MiB, "
        f"so they are ended (status 137). Raise GPU_SHARE_HOST_MEMORY_LIMIT or --host-memory, or use less.\n"
    ).encode()


def end(tree: Tree) -> None:
    """Kill every member."""
    if tree.root_is_running and proc.pid_of(tree.root) == 1:
        _end_init(tree)
    tree.kill()


def _end_init(tree: Tree) -> None:
    """End a container's first process, and with it the container and this watcher.

    It ignores SIGKILL from inside the container, but not the one that the kernel sends at the CPU-time
    limit. That ends it if it is computing; if it is waiting, its handler for INIT_SIGNAL exits with 137.
    """
    tree.send(signal.SIGSTOP)
    with contextlib.suppress(OSError):
        resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))
    with contextlib.suppress(OSError):
        os.kill(1, INIT_SIGNAL)
    time.sleep(2)
