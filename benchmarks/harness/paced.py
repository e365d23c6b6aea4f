"""Asking workloads/paced.py to work, and what it answers."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from harness.workers import Worker

#: The seconds between an urgent worker's pages.
PAUSE = 0.04


class Figures(NamedTuple):
    #: Steps a second.
    rate: float
    lowest_answer: float
    highest_answer: float
    #: The milliseconds that each step took.
    times: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def slowest(self) -> float:
        """The 99th percentile."""
        return sorted(self.times)[int(len(self.times) * 0.99)]

    def is_like(self, usual: "Figures") -> bool:
        """Libraries choose their algorithms by timing them, so two processes may differ in the last digits."""
        slack = 1e-3 * abs(usual.highest_answer)
        return (
            usual.lowest_answer - slack
            <= self.lowest_answer
            <= self.highest_answer
            <= usual.highest_answer + slack
        )


def repeat(worker: Worker, seconds: float, pause: float = 0) -> Figures:
    rate, lowest, highest, *times = worker.ask(f"{seconds} {pause}")[0]
    return Figures(rate, lowest, highest, times)


def pooled(rounds: Sequence[Figures]) -> Figures:
    """Several rounds of the same length as one."""
    return Figures(
        statistics.mean(each.rate for each in rounds),
        min(each.lowest_answer for each in rounds),
        max(each.highest_answer for each in rounds),
        [taken for each in rounds for taken in each.times],
    )
