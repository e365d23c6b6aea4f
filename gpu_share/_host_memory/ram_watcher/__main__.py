"""`python -S -m ram_watcher SIZE MARK ROOT [CGROUP RESTORES_PARENT]`; it answers `watching IDENTITY`."""

import contextlib
import os
import signal
import sys

from . import proc
from .job_cgroup import JobCgroup
from .tree import WATCHER_NAME, Tree
from .watch import watch

# Schedulers send these to every process of a job, and the program may survive them.
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main(size: str, mark: str, root: str, folder: str = "", restores_parent: str = "") -> None:
    """Leave the program's children, say that we are ready, and watch until the job has ended."""
    if os.fork():
        os._exit(0)
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as name:
        name.write(WATCHER_NAME)
    os.chdir("/")
    tree = Tree(root, int(mark))
    tree.refresh()
    group = JobCgroup(folder, restores_parent=restores_parent == "1") if folder else None
    os.write(1, f"watching {proc.identity(os.getpid())}\n".encode())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        watch(tree, int(size), group)
    finally:
        if group:
            group.remove()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
