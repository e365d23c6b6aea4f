"""The watcher's start. It answers `watching IDENTITY` on stdout."""

import os

from gpu_share._host_memory.ram_watcher import marks
from gpu_share._host_memory.ram_watcher.job_cgroup import JobCgroup
from gpu_share._host_memory.ram_watcher.watch import watch
from gpu_share._os import detached, proc
from gpu_share._os.tree import Tree


def main(size: str, mark: str, root: str, folder: str = "", restores_parent: str = "") -> None:
    """Say that we are ready, and watch until the job has ended."""
    tree = Tree(lambda process: marks.carries(process.pid, int(mark)), root)
    tree.refresh()
    group = JobCgroup(folder, restores_parent=restores_parent == "1") if folder else None
    os.write(1, f"watching {proc.identity(os.getpid())}\n".encode())
    detached.release(1)
    try:
        watch(tree, int(size), group)
    finally:
        if group:
            group.remove()
    os._exit(0)
