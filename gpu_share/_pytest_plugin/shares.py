"""How a run's cap is split among workers, and the workers among cards. Pure."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_share._caps import LEAST_SHARE
from gpu_share._devices import Card
from gpu_share._sizes import MIB


@dataclass(frozen=True)
class Split:
    """`total` bytes for the workers of one run, who may use the cards that `overheads` names."""

    total: int
    overheads: Mapping[Card, int]
    #: What libraries are likely to add, where `overheads` is only the context.
    libraries: int = 0

    def share(self, workers: int) -> int:
        """What each worker gets. One alone gets the very size that was asked for."""
        return self.total // workers // MIB * MIB if workers > 1 else self.total

    def most(self) -> int:
        """The largest number of workers that works; 0 if none does."""
        return self._largest(self.total, comfortable=False)

    def most_with_libraries(self) -> int:
        """The same for workers that each start a framework's libraries."""
        return Split(
            self.total, {card: size + self.libraries for card, size in self.overheads.items()}
        ).most()

    def advised(self, cores: int) -> int:
        """Workers for `-n auto`: each should have as much for its tensors as its overhead takes."""
        return self._largest(cores, comfortable=True) or 1

    def _largest(self, bound: int, *, comfortable: bool) -> int:
        least = min(self.overheads.values()) + LEAST_SHARE
        room = sum(card.total or 0 for card in self.overheads)
        counts = range(min(bound, min(self.total, room) // least), 0, -1)
        return next((count for count in counts if self._fits(count, comfortable=comfortable)), 0)

    def _fits(self, workers: int, *, comfortable: bool) -> bool:
        share = self.share(workers)
        seats = (
            min((card.total or 0) // share, 1 if card.exclusive else workers)
            for card, overhead in self.overheads.items()
            if share >= overhead + max(LEAST_SHARE, overhead + 2 * self.libraries if comfortable else 0)
        )
        return sum(seats) >= workers


def spread(workers: int, sizes: Mapping[Card, int], rooms: Mapping[Card, int]) -> list[Card] | None:
    """A card for each worker, as evenly as the rooms allow; None if they do not all fit.

    `sizes` is what one worker takes on each card.
    """
    chosen: list[Card] = []
    counts: Counter[Card] = Counter()
    for _ in range(workers):
        left = {card: rooms[card] - (counts[card] + 1) * size for card, size in sizes.items()}
        fitting = [card for card in sizes if left[card] >= 0]
        if not fitting:
            return None
        chosen.append(min(fitting, key=lambda card: (counts[card], -left[card])))
        counts[chosen[-1]] += 1
    return chosen
