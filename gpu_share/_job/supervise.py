"""One round of looking for any number of jobs, at a cost that is linear in them."""

import time
from collections.abc import Callable

from gpu_share._devices import Card, sampling
from gpu_share._devices.sampling import Sample
from gpu_share._job.watch import Origin, Watch
from gpu_share._os import proc


class Supervisor:
    """Takes one sample for all its jobs, and for `each`, who may want one every `interval` seconds."""

    def __init__(self, each: Callable[[Sample], None] | None = None, interval: float = 0) -> None:
        self.watches: set[Watch] = set()
        self._each, self._interval = each, interval
        self._sample_due = time.monotonic() if each else float("inf")
        self._owners: dict[int, tuple[Origin, list[Watch]]] = {}

    @property
    def pause(self) -> float:
        """Seconds until the next look is due."""
        return max(0.0, min([self._sample_due, *(watch.due for watch in self.watches)]) - time.monotonic())

    def look(self, *, last: bool = False) -> None:
        """Do what is due. The `last` look is for `each` alone."""
        now = time.monotonic()
        due = [] if last else [watch for watch in self.watches if now >= watch.due]
        newest = proc.newest_pid() if due else 0
        wanting = {watch for watch in due if watch.wants_sample(now, newest)}
        for watch in due:
            if watch not in wanting:
                watch.glance(now)
        samples = self._each is not None and (last or now >= self._sample_due)
        if not (samples or wanting):
            return
        sample = sampling.sample()
        if samples and self._each:
            self._each(sample)
            self._sample_due = max(self._sample_due + self._interval, time.monotonic())
        uses = self._divide(sample) if wanting else {}
        for watch in wanting:
            watch.look(sample, uses.get(watch, {}), newest)

    def _divide(self, sample: Sample) -> dict[Watch, dict[Card, dict[int, int]]]:
        listed = {pid for processes in sample.processes.values() for pid in processes or ()}
        self._owners = {pid: self._owners_of(pid) for pid in listed}
        uses: dict[Watch, dict[Card, dict[int, int]]] = {}
        for card, processes in sample.processes.items():
            for pid, use in (processes or {}).items():
                for watch in self._owners[pid][1]:
                    uses.setdefault(watch, {}).setdefault(card, {})[pid] = use
        return uses

    def _owners_of(self, pid: int) -> tuple[Origin, list[Watch]]:
        """A process keeps them for as long as it stays on a card. Only a job that tracks its members can gain one."""
        origin, owners = self._owners.get(pid) or (Origin.of(pid), None)
        if owners is None or (not owners and len(self.watches) == 1):
            owners = [watch for watch in self.watches if watch.has(origin)]
        return origin, owners
