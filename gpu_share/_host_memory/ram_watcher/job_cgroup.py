"""The job's cgroup once it exists: entering it, asking whether it ended the job, and removing it."""

import contextlib
import os
import time

from gpu_share._os import proc

WATCHER_SUFFIX = "-watcher"


def enter(folder: str, pid: int) -> None:
    """Move a process into a cgroup."""
    _write(f"{folder}/cgroup.procs", str(pid))


class JobCgroup:
    """`restores_parent`: it was we who handed the memory controller down, so we take that back."""

    def __init__(self, folder: str, *, restores_parent: bool) -> None:
        self.folder = folder
        self.restores_parent = restores_parent

    def fatal_use(self) -> int | None:
        """The use at which the kernel ended the job for this cgroup's own limit, or None if it has not."""
        if not self._count("memory.events", b"oom_kill"):
            return None
        local = os.path.exists(f"{self.folder}/memory.events.local")
        if not self._count("memory.events.local" if local else "memory.events", b"oom"):
            return None
        return int(proc.read(f"{self.folder}/memory.peak") or proc.read(f"{self.folder}/memory.max") or 0)

    def remove(self) -> None:
        """Leave the parent cgroup as we found it, as far as it was made and is empty."""
        parent = os.path.dirname(self.folder)
        deadline = time.monotonic() + 2
        while self._count("cgroup.events", b"populated") and time.monotonic() < deadline:
            time.sleep(0.02)
        with contextlib.suppress(OSError):
            for folder, _, _ in os.walk(self.folder, topdown=False):
                os.rmdir(folder)
            if self.restores_parent:
                _write(f"{parent}/cgroup.subtree_control", "-memory")
        for pid in proc.read(f"{self.folder}{WATCHER_SUFFIX}/cgroup.procs").split():
            with contextlib.suppress(OSError):
                enter(parent, int(pid))
        with contextlib.suppress(OSError):
            os.rmdir(self.folder + WATCHER_SUFFIX)

    def _count(self, file: str, key: bytes) -> int:
        words = proc.read(f"{self.folder}/{file}").split()
        return int(words[words.index(key) + 1]) if key in words else 0


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
