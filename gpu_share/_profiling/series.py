"""Memory over time as a step function, and how a long one is shortened without losing a peak."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import accumulate

from gpu_share._sizes import MIB

# About 14 bytes each in the record.
MOST_POINTS = 1_000_000
_MOST_IN_ONE = 120_000
_FEWEST = 12


def to_mib(size: int) -> int:
    """Whole MiB, rounded up so that some memory never reads as none."""
    return -(-size // MIB)


@dataclass
class Series:
    """`mib[i]` holds from `ms[i]` until the next point. Only changes are stored."""

    ms: list[int] = field(default_factory=list)
    mib: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.ms) != len(self.mib) or self.ms != sorted(self.ms):
            raise ValueError("a series needs one value for each time, and its times in order")

    @property
    def peak(self) -> int | None:
        """None if nothing was ever measured."""
        return max(self.mib, default=0) or None

    def median(self, end_ms: int) -> int:
        """The level that is not passed for half of the time in which anything is held; 0 if there is no such time."""
        spans = zip(self.mib, self.ms, [*self.ms[1:], end_ms], strict=False)
        held = sorted((mib, max(end - start, 1)) for mib, start, end in spans if mib)
        times = list(accumulate(length for _, length in held))
        return held[bisect_left(times, times[-1] / 2)][0] if held else 0

    def add(self, ms: int, mib: int) -> None:
        if not self.mib or mib != self.mib[-1]:
            self.ms.append(max(ms, self.ms[-1]) if self.ms else ms)
            self.mib.append(mib)

    def add_spike(self, ms: int, mib: int) -> None:
        """Insert a level that held for only a moment."""
        at = bisect_right(self.ms, ms)
        self.mib[at:at] = [mib, self.mib[at - 1] if at else 0]
        self.ms[at:at] = [ms, ms]

    def thin(self, most: int) -> None:
        """Keep the highest, lowest and last point of each stretch of time, at most `most` points in all."""
        width = (self.ms[-1] - self.ms[0]) // (most // 3 - 1) + 1
        kept, start = [0], 1
        while start < len(self.ms):
            stop = bisect_left(self.ms, self.ms[start] + width, start)
            values = self.mib[start:stop]
            kept += sorted({start + values.index(max(values)), start + values.index(min(values)), stop - 1})
            start = stop
        self.ms = [self.ms[index] for index in kept]
        self.mib = [self.mib[index] for index in kept]


def keep_within_budget(everything: list[Series], most: int = MOST_POINTS) -> None:
    """Halve the longest series until all fit. GPU memory changes seldom, so it is the last to lose detail."""
    total = sum(len(series.ms) for series in everything)
    for series in sorted(everything, key=lambda series: -len(series.ms)):
        length = len(series.ms)
        if length < 2 * _FEWEST or (total <= most and length <= _MOST_IN_ONE):
            return
        series.thin(length // 2)
        total -= length - len(series.ms)
