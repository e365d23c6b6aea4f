"""Which shared memory is the job's own. The kernel does not say who filled a segment, so this goes by evidence.

What a segment held before the job is never the job's. The rest is, unless something points to another program,
and then it is doubtful: worth a warning, but never a reason to end the job.
"""

import contextlib
import os
import time

from gpu_share._host_memory.ram_watcher import birth, memory, segments
from gpu_share._host_memory.ram_watcher.segments import Key, Segment, Survey
from gpu_share._os import proc
from gpu_share._os.detached import HELPERS
from gpu_share._os.tree import Tree

_PAGE = os.sysconf("SC_PAGE_SIZE")


class Tally:
    """The bytes that one survey found."""

    def __init__(self) -> None:
        self.own: dict[Key, int] = {}
        self.doubtful = 0  # they exist, but may be another program's
        self.unmeasured = 0  # mapped, and may not exist


class _History:
    """What is known of a segment for as long as the job holds it."""

    def __init__(self, earlier: int, *, measured: bool) -> None:
        self.earlier = earlier
        self.measured = measured
        self.was_writable = False
        self.has_other_writers = False


class Ownership:
    """Judges the segments that a job holds."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._began = _start_of(tree)
        self._histories: dict[Key, _History] = {}
        self._at_start = segments.in_dev_shm() | {
            key: size for key, (size, _, maker) in segments.system_v().items() if maker not in tree.members
        }

    def tally(self, survey: Survey) -> Tally:
        """Sort the bytes of a survey."""
        self._recall(survey)
        tally = Tally()
        users, writes = (
            self._users_and_writes() if any(s.named for s in survey.segments.values()) else ((), 0)
        )
        for key, history in self._histories.items():
            segment = survey.segments[key]
            history.was_writable |= segment.writable
            if segment.size is None:
                # Processes are read in turn, and a page's share rises when one of its holders ends.
                size = min(segment.resident, segment.mapped)
                tally.unmeasured += max(0, segment.mapped - max(size, history.earlier))
            else:
                size = segment.size
                history.earlier = min(history.earlier, size)
            size = max(0, size - history.earlier)
            could_fill = history.was_writable and segment.user in (None, *users) and size <= writes
            if history.has_other_writers or (segment.named and not could_fill):
                tally.doubtful += size
            elif size:
                tally.own[key] = size
                writes -= size if segment.named else 0
        return tally

    def look_for_other_writers(self) -> None:
        """This reads every process of the machine, so it is for a job that is about to be ended."""
        others = [found for found in map(proc.process, proc.pids()) if found and found.name not in HELPERS]
        # After the listing, so that a worker forked since the last look is not taken for another program.
        self._tree.refresh()
        strangers = [found.pid for found in others if found.pid not in self._tree.members]
        for key, segment in Survey(strangers, resident=False).segments.items():
            if segment.writable and key in self._histories:
                self._histories[key].has_other_writers = True

    def _recall(self, survey: Survey) -> None:
        known, self._histories = self._histories, {}
        for key, segment in survey.segments.items():
            measured = segment.size is not None
            if key in known and (known[key].measured or not measured):
                self._histories[key] = known[key]
                continue
            with contextlib.suppress(OSError):  # its holder has just let go, so the next survey decides
                self._histories[key] = _History(self._earlier(key, segment), measured=measured)

    def _earlier(self, key: Key, segment: Segment) -> int:
        """The bytes that a segment had before the job. Where that is unknown, all that it has at first sight."""
        born = birth.of_file(segment.path, key[1]) if segment.path and key[0] != segments.SYSTEM_V else None
        if born is not None:
            return 0 if born >= self._began else self._at_start.get(key, segment.size or 0)
        if key in self._at_start:
            return self._at_start[key]
        would_be_listed = key[0] == segments.SYSTEM_V or os.path.dirname(segment.name) == "/dev/shm"
        return (segment.size or 0) if segment.named and not would_be_listed else 0

    def _users_and_writes(self) -> tuple[tuple[int, ...], int]:
        """The members' users, and the most that members and their children have written, by fault or by call."""
        users, writes, pids = {os.geteuid()}, 0, set(self._tree.members)
        for pid in self._tree.members:
            with contextlib.suppress(OSError):
                users.add(os.stat(memory.folder(pid)).st_uid)
            # An ended child's figures pass to its parent only when it is reaped.
            pids.update(map(int, proc.read(f"/proc/{pid}/task/{pid}/children").split()))
        for pid in pids:
            faults = proc.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[7:11]
            written = proc.read(f"{memory.folder(pid)}/io").partition(b"wchar:")[2].split()[:1]
            writes += sum(map(int, faults)) * _PAGE + sum(map(int, written))
        return tuple(users), writes


def _start_of(tree: Tree) -> float:
    """When the job's first process started, in seconds since the epoch, rounded up to a tick."""
    if not tree.root_is_running:
        return time.time()
    since_boot = (tree.members[proc.pid_of(tree.root)].started + 1) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
