"""One GPU's account in this process: its cap, the allocators that share it, and whether it holds."""

from collections import deque
from dataclasses import dataclass, field

from gpu_share import _budget
from gpu_share._budget import Cap, Holder
from gpu_share._devices import Card
from gpu_share._runtime import cards
from gpu_share._sizes import MIB, mib
from gpu_share.adapter import Allocator, Share

# Room for the next library's kernels once the overhead has outgrown its estimate.
_HEADROOM = 64 * MIB


@dataclass(eq=False)
class Tenant:
    """An allocator that has claimed a share."""

    framework: str
    allocator: Allocator
    share: Share | None = None

    @property
    def is_final(self) -> bool:
        return self.share is not None and self.allocator.resize is None


@dataclass
class Account:
    """The caller holds the books' lock."""

    device: int
    card: Card
    cap: Cap | None = None
    guarded: bool = False
    tenants: list[Tenant] = field(default_factory=list)
    # The lower of two readings counts: the allocator and NVML cannot be read at the same instant.
    _overheads: deque[int] = field(default_factory=lambda: deque([0, 0], maxlen=2))

    def used(self) -> int | None:
        return cards.own_use(self.device, self.card)

    def measure_overhead(self) -> int | None:
        """What the process holds outside all allocators, or None if NVML or an allocator does not tell."""
        readers = [tenant.allocator.held for tenant in self.tenants]
        if not readers or not all(readers):
            return None
        before = sum(read() for read in readers if read)
        used = self.used()
        if used is None:
            return None
        overhead = max(0, used - max(before, sum(read() for read in readers if read)))
        self._overheads.append(overhead)
        return overhead

    def pool(self, *, measured: bool) -> int | None:
        """What the allocators may take together. With `measured`, an overhead that proves larger counts."""
        if self.cap is None:
            return None
        seen = min(self._overheads)
        outgrown = measured and seen > self.cap.overhead
        return self.cap.size - (seen + _HEADROOM if outgrown else self.cap.overhead)

    def held(self) -> list[int]:
        """What each tenant holds. Those that cannot say share whatever else the process is seen to hold."""
        known = [tenant.allocator.held() if tenant.allocator.held else None for tenant in self.tenants]
        silent = [t for t, held in zip(self.tenants, known, strict=True) if held is None and t.share]
        used = self.used() if silent else None
        context = max(0, (self.cap.overhead if self.cap else 0) - _budget.LIBRARIES)

        def guess(tenant: Tenant) -> int:
            limit = (tenant.share.size or 0) if tenant.share else 0
            if used is None or not tenant.share:
                return limit
            return min(limit, max(0, used - context - sum(filter(None, known))) // len(silent))

        return [guess(t) if held is None else held for t, held in zip(self.tenants, known, strict=True)]

    def live(self) -> int:
        """Bytes that the program is using in all allocators."""
        pairs = zip(self.tenants, self.held(), strict=True)
        return sum(tenant.allocator.live() if tenant.allocator.live else held for tenant, held in pairs)

    def divide(self, pool: int | None) -> None:
        """Give every tenant that can still take one its share of `pool`."""
        sizes: list[int | None] = [None] * len(self.tenants)
        if pool is not None:
            holders = [
                Holder(held, (tenant.share.size or pool) if tenant.share and tenant.is_final else None)
                for tenant, held in zip(self.tenants, self.held(), strict=True)
            ]
            sizes = [*_budget.divide(pool, holders, guarded=self.guarded)]
        total = cards.shown_total(self.device) or self.card.total
        for tenant, size in zip(self.tenants, sizes, strict=True):
            share = Share(size, total)
            if share != tenant.share and not tenant.is_final:
                tenant.share = share
                if tenant.allocator.resize:
                    tenant.allocator.resize(share)

    def breach(self, pool: int | None) -> tuple[str, str] | None:
        """Why the cap does not hold on this GPU, if it does not: a kind of fault, and its description."""
        if self.cap is None or pool is None:
            return None
        used = self.used()
        seen = sum(self.held()) if used is None else used
        if seen > self.cap.size:
            return "above", f"the process already holds {mib(seen)}, and only the program can free that"
        if self.guarded:
            return None
        for tenant in self.tenants:
            if tenant.share and tenant.is_final and (tenant.share.size or pool + 1) > pool:
                return "final", f"{tenant.framework} started with a higher limit, which it cannot change"
        if (
            sum(tenant.share.size or 0 for tenant in self.tenants if tenant.share) > pool
            and len(self.tenants) > 1
        ):
            names = " and ".join(dict.fromkeys(tenant.framework for tenant in self.tenants))
            return "sum", (
                f"the allocators of {names} share it, and without the guard nothing bounds their sum: "
                "one had been given all of it and cannot give any back"
            )
        return None
