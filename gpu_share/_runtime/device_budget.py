"""One GPU's part of this process's budget: its cap, the allocators that share it, and whether it holds."""

from collections import deque
from dataclasses import dataclass, field

from gpu_share import _caps
from gpu_share._caps import Cap, Holder
from gpu_share._devices import Card
from gpu_share._runtime import cards
from gpu_share._sizes import MIB, mib
from gpu_share.adapter import Allocator, Share

# Room for the next library's kernels once the overhead has outgrown its estimate.
_HEADROOM = 64 * MIB


@dataclass(eq=False)
class RegisteredAllocator:
    """An allocator that has claimed a share."""

    framework: str
    allocator: Allocator
    share: Share | None = None

    @property
    def is_final(self) -> bool:
        return self.share is not None and self.allocator.resize is None


@dataclass
class DeviceBudget:
    """The caller holds the process budget's lock."""

    device: int
    card: Card
    cap: Cap | None = None
    guarded: bool = False
    allocators: list[RegisteredAllocator] = field(default_factory=list)
    # The lower of two readings counts: the allocator and NVML cannot be read at the same instant.
    _overheads: deque[int] = field(default_factory=lambda: deque([0, 0], maxlen=2))

    def used(self) -> int | None:
        return cards.own_use(self.device, self.card)

    def measure_overhead(self) -> int | None:
        """What the process holds outside all allocators, or None if NVML or an allocator does not tell."""
        readers = [registered.allocator.held for registered in self.allocators]
        if not readers or not all(readers):
            return None
        before = sum(read() for read in readers if read)
        used = self.used()
        if used is None:
            return None
        overhead = max(0, used - max(before, sum(read() for read in readers if read)))
        self._overheads.append(overhead)
        return overhead

    def allocatable(self, *, measured: bool) -> int | None:
        """What the allocators may take together. With `measured`, an overhead that proves larger counts."""
        if self.cap is None:
            return None
        seen = min(self._overheads)
        outgrown = measured and seen > self.cap.overhead
        return self.cap.size - (seen + _HEADROOM if outgrown else self.cap.overhead)

    def held(self) -> list[int]:
        """What each allocator holds. Those that cannot say share whatever else the process is seen to hold."""
        known = [
            registered.allocator.held() if registered.allocator.held else None
            for registered in self.allocators
        ]
        silent = [t for t, held in zip(self.allocators, known, strict=True) if held is None and t.share]
        used = self.used() if silent else None
        context = max(0, (self.cap.overhead if self.cap else 0) - _caps.LIBRARIES)

        def guess(registered: RegisteredAllocator) -> int:
            limit = (registered.share.size or 0) if registered.share else 0
            if used is None or not registered.share:
                return limit
            return min(limit, max(0, used - context - sum(filter(None, known))) // len(silent))

        return [guess(t) if held is None else held for t, held in zip(self.allocators, known, strict=True)]

    def live(self) -> int:
        """Bytes that the program is using in all allocators."""
        pairs = zip(self.allocators, self.held(), strict=True)
        return sum(
            registered.allocator.live() if registered.allocator.live else held for registered, held in pairs
        )

    def divide(self, allocatable: int | None) -> None:
        """Give every allocator that can still take one its share of `allocatable`."""
        sizes: list[int | None] = [None] * len(self.allocators)
        if allocatable is not None:
            holders = [
                Holder(
                    held,
                    (registered.share.size or allocatable)
                    if registered.share and registered.is_final
                    else None,
                )
                for registered, held in zip(self.allocators, self.held(), strict=True)
            ]
            sizes = [*_caps.divide(allocatable, holders, guarded=self.guarded)]
        total = cards.shown_total(self.device) or self.card.total
        for registered, size in zip(self.allocators, sizes, strict=True):
            share = Share(size, total)
            if share != registered.share and not registered.is_final:
                registered.share = share
                if registered.allocator.resize:
                    registered.allocator.resize(share)

    def breach(self, allocatable: int | None) -> tuple[str, str] | None:
        """Why the cap does not hold on this GPU, if it does not: a kind of fault, and its description."""
        if self.cap is None or allocatable is None:
            return None
        used = self.used()
        seen = sum(self.held()) if used is None else used
        if seen > self.cap.size:
            return "above", f"the process already holds {mib(seen)}, and only the program can free that"
        if self.guarded:
            return None
        for registered in self.allocators:
            if (
                registered.share
                and registered.is_final
                and (registered.share.size or allocatable + 1) > allocatable
            ):
                return "final", f"{registered.framework} started with a higher limit, which it cannot change"
        if (
            sum(registered.share.size or 0 for registered in self.allocators if registered.share)
            > allocatable
            and len(self.allocators) > 1
        ):
            names = " and ".join(dict.fromkeys(registered.framework for registered in self.allocators))
            return "sum", (
                f"the allocators of {names} share it, and without the guard nothing bounds their sum: "
                "one had been given all of it and cannot give any back"
            )
        return None
