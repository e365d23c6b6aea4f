"""Saying why a job ends, and ending it so that its status is 137."""

import contextlib
import os
import resource
import select
import signal
import time

from . import proc
from .tree import Tree

INIT_SIGNAL = signal.SIGRTMAX - 3
_MIB = 1 << 20
_PATIENCE_SECONDS = 10.0


def message(use: int, limit: int, *, by_kernel: bool) -> bytes:
    """The job's last line."""
    limit_text = f"{limit / _MIB:,.1f}".removesuffix(".0")
    what = "which reached" if by_kernel else "which is over"
    return (
        f"gpu-share: this program and its children used {-(-use // _MIB):,} MiB of RAM, "
        f"{what} the host memory limit of {limit_text} MiB, "
        f"so they are ended (status 137). Raise GPU_SHARE_HOST_MEMORY_LIMIT or --host-memory, or use less.\n"
    ).encode()


def say(line: bytes, tree: Tree, *, have_stderr: bool) -> None:
    """Write to the root's stderr, or to a survivor's once the root has gone. A full pipe is skipped."""
    with contextlib.suppress(OSError, StopIteration):
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
        stream = 2 if have_stderr else os.open(f"/proc/{next(iter(tree.members))}/fd/2", flags)
        if select.select([], [stream], [], 0.1)[1]:
            os.write(stream, line)


def end(tree: Tree) -> None:
    """Kill every member. The root goes first: it must not see a child die and exit with another status."""
    if tree.root_is_running and proc.pid_of(tree.root) == 1:
        _end_init(tree)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not tree.is_empty() and time.monotonic() < deadline:  # members may be forking meanwhile
        _signal_all(tree, signal.SIGKILL)
        time.sleep(0.005)
        tree.refresh()


def _end_init(tree: Tree) -> None:
    """End a container's first process, and with it the container and this watcher.

    It ignores SIGKILL from inside the container, but not the one that the kernel sends at the CPU-time
    limit. That ends it if it is computing; if it is waiting, its handler for INIT_SIGNAL exits with 137.
    """
    _signal_all(tree, signal.SIGSTOP)
    with contextlib.suppress(OSError):
        resource.prlimit(1, resource.RLIMIT_CPU, (0, 0))
    with contextlib.suppress(OSError):
        os.kill(1, INIT_SIGNAL)
    time.sleep(2)


def _signal_all(tree: Tree, number: int) -> None:
    for member in sorted(tree.members.values(), key=lambda each: (each.identity != tree.root, each.started)):
        if proc.is_running(member.identity):
            with contextlib.suppress(OSError):
                os.kill(member.pid, number)
