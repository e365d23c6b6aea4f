"""Which processes belong to a reservation."""

import functools
from collections.abc import Mapping

from gpu_share import _env
from gpu_share._os import proc
from gpu_share._os.detached import HELPERS


def carried(pid: int) -> list[str]:
    """The reservations named in the environment that a process started with."""
    return proc.variable(pid, _env.RESERVATIONS).split(",")


def carriers() -> dict[str, list[int]]:
    """By reservation, the processes that we may inspect which were started inside it."""
    found: dict[str, list[int]] = {}
    for pid in proc.pids():
        for name in filter(None, carried(pid)):
            found.setdefault(name, []).append(pid)
    return found


def has_gpu_driver(pid: int) -> bool:
    """Whether a process has loaded a GPU driver, without which it holds no GPU memory."""
    mapped = proc.read(f"/proc/{pid}/maps")
    return b"libcuda." in mapped or b"libhsa-runtime" in mapped


class Census:
    """Reads /proc at most once for each thing, however many jobs ask."""

    def __init__(self) -> None:
        self.carried = functools.cache(carried)
        self.line = functools.cache(lambda pid: [each.pid for each in proc.ancestry(pid)])
        self.files = functools.cache(lambda pid: {path.rpartition("/")[2] for path in proc.open_files(pid)})
        self._listings: dict[int, Listing] = {}

    @functools.cached_property
    def carriers(self) -> Mapping[str, list[int]]:
        return carriers()

    @functools.cached_property
    def _living(self) -> list[proc.Process]:
        return [each for each in map(proc.process, proc.pids()) if each and each.name not in HELPERS]

    @functools.cached_property
    def _sessions(self) -> set[int]:
        return {each.session for each in self._living}

    def listing(self, processes: Mapping[int, int]) -> "Listing":
        """Made once for each list that the driver gave."""
        if id(processes) not in self._listings:
            self._listings[id(processes)] = Listing(processes, self)
        return self._listings[id(processes)]

    def is_over(self, name: str, root: int) -> bool:
        """Whether a job has ended under a launcher that is stopped, and so cannot let go of its record."""
        first = proc.process(root, ended=True)
        launcher = proc.process(first.parent) if first and first.ended else None
        if not (first and launcher and launcher.is_stopped) or name in self.carriers:
            return False
        # Another user's variables cannot be read. A job has a session, or its launcher adopts its orphans.
        if first.session == root:
            return root not in self._sessions
        return all(each.parent != launcher.pid for each in self._living)


class Listing:
    """The processes on a card, so arranged that a job finds its own without looking at the others."""

    def __init__(self, processes: Mapping[int, int], census: Census) -> None:
        self._processes = processes
        self._by_sign: dict[int | str | None, set[int]] = {}
        for pid in processes:
            line = census.line(pid)
            names = {name for each in line for name in census.carried(each) if name}
            signs: list[int | str] = [*line, *(names or census.files(pid))]
            for sign in signs:
                self._by_sign.setdefault(sign, set()).add(pid)
        #: Whether each answer occurs, to the question whether a listed process exists here.
        self.exist = {bool(census.line(pid)) for pid in processes}

    def use_of(self, name: str, root: int | None) -> int | None:
        """What the processes of a job hold; None if it has none here."""
        pids = self._by_sign.get(name, set()) | self._by_sign.get(root, set())
        return sum(self._processes[pid] for pid in pids) if pids else None


@functools.lru_cache(maxsize=1)
def census_of(second: int) -> Census:
    """One census for all the jobs that a launcher measures within a second."""
    return Census()
