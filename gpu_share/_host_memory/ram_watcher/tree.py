"""Which processes belong to the job."""

import os
import time

from . import marks, proc

WATCHER_NAME = b"gpu-share-watch"
_RELIST_SECONDS = 2.0  # some sandboxes have a /proc/loadavg that never changes


class Tree:
    """The root, its descendants, and the orphans among them. Once a member, always a member."""

    def __init__(self, root: str, mark: int) -> None:
        self.root = root
        self._mark = mark
        first = proc.process(proc.pid_of(root))
        self.members = {first.pid: first} if first and first.identity == root else {}
        self._seen = {os.getpid(), *self.members}
        self._newest = b""
        self._unsettled = False
        self._listed_at = 0.0

    @property
    def root_is_running(self) -> bool:
        """As of the last refresh."""
        found = self.members.get(proc.pid_of(self.root))
        return found is not None and found.identity == self.root

    def refresh(self) -> None:
        """Read every member again, and look for new ones."""
        before = len(self.members)
        readings = ((known, proc.process(pid)) for pid, known in self.members.items())
        self.members = {
            now.pid: now
            for known, now in readings
            if now and now.started == known.started and now.name != WATCHER_NAME
        }
        newest = proc.newest_pid()
        changed = newest != self._newest or len(self.members) < before
        # A PID is taken a moment before its process is listed, so look once more after each change.
        if changed or self._unsettled or time.monotonic() > self._listed_at + _RELIST_SECONDS:
            self._admit()
        self._newest, self._unsettled = newest, changed

    def is_empty(self) -> bool:
        """Whether the job has ended. A daemon's parent may have forked and gone during the last listing."""
        for _ in range(3):
            if self.members:
                return False
            self._admit()
        return not self.members

    def _admit(self) -> None:
        present = proc.pids()
        readings = map(proc.process, present - self._seen)
        new = [found for found in readings if found and found.name != WATCHER_NAME]
        self._seen, self._listed_at = present, time.monotonic()
        self.members.update({found.pid: found for found in new if marks.carries(found.pid, self._mark)})
        while children := {p.pid: p for p in new if p.parent in self.members and p.pid not in self.members}:
            self.members.update(children)
