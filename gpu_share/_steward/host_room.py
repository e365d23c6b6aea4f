"""Whether host RAM can take what is to be parked, so that parking never gets a job killed."""

from collections.abc import Iterator, Sequence

from gpu_share import _env
from gpu_share._host_memory import hierarchy, job
from gpu_share._host_memory.ram_watcher import memory
from gpu_share._os import proc
from gpu_share._page import folder
from gpu_share._page.members import Member
from gpu_share._sizes import MIB, mib

# Other jobs may be parking at the same moment, and all go on running.
_SPARE_PART, _LEAST_SPARE, _SPARE_IN_JOB = 0.05, 256 * MIB, 32 * MIB


class Peaks:
    """The most RAM that each process of one job has needed for itself.

    A parked process runs on, and may need as much again before the driver call that wakes it.
    """

    def __init__(self) -> None:
        self._most: dict[int, int] = {}
        self._parked: dict[int, int] = {}

    def note_parking(self, members: Sequence[Member]) -> None:
        """The copy is about to raise the kernel's figure."""
        for pid in {member.pid for member in members}:
            size = sum(member.held for member in members if member.pid == pid)
            self._parked[pid] = max(size, self._parked.get(pid, 0))

    def total(self, pids: set[int]) -> int:
        """No less than the limit's watcher counts: it divides shared pages, and we do not."""
        self._parked = {pid: size for pid, size in self._parked.items() if pid in pids}
        self._most = {
            pid: max(self._most.get(pid, 0), memory.most_held(pid) - self._parked.get(pid, 0)) for pid in pids
        }
        return sum(max(most, sum(memory.held(pid))) for pid, most in self._most.items())


def objection(members: Sequence[Member], page: str, peaks: Peaks) -> str | None:
    """Why these members of the job on `page` must not be parked now, if there is a reason."""
    size = sum(member.held for member in members)
    for name, total, free in _bounds():
        if size > free - max(_LEAST_SPARE, total * _SPARE_PART):
            return f"it would move {mib(size)} to host RAM, and {name} has only {mib(max(0, free))} free"
    limit = min(filter(None, _job_limits(members)), default=None)
    if limit and size > (left := limit - peaks.total(_job_pids(members, page))) - _SPARE_IN_JOB:
        return (
            f"it would move {mib(size)} to host RAM, and its host memory limit of {mib(limit)} leaves only "
            f"{mib(max(0, left))} beside the most that it has needed; raise GPU_SHARE_HOST_MEMORY_LIMIT"
        )
    return None


def _bounds() -> Iterator[tuple[str, int, int]]:
    """The name, size and free bytes of the machine and of each cgroup around us."""
    yield "the machine", *memory.machine_room()
    for bound in hierarchy.bounds():
        yield "its container", bound.limit, bound.free


def _job_limits(members: Sequence[Member]) -> Iterator[int]:
    for member in members:
        yield member.host_mebibytes * MIB
        if inherited := job.parse(proc.variable(member.pid, _env.HOST_JOB)):
            yield inherited.size


def _job_pids(members: Sequence[Member], page: str) -> set[int]:
    known = {member.pid for member in members}
    carriers = {pid for pid in proc.pids() if page in folder.carried(pid)} | known
    # A job that began in apply() has a first process whose variables do not show that.
    parents = {each.parent for pid in carriers if (each := proc.process(pid))}
    roots = {pid for pid in parents if any(path.startswith(page) for path in proc.open_files(pid))}
    return carriers | roots
