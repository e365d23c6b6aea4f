"""The protocol between gpu-share and a framework's adapter. See docs/writing-an-adapter.md."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Protocol

__all__ = ["Adapter", "Allocator", "Budget", "Share"]


@dataclass(frozen=True)
class Share:
    """What one allocator may take on one GPU."""

    size: int | None
    """The cap less the overhead and less other allocators' part, above zero. None if the GPU has no cap."""
    total: int | None
    """The card's size as the framework sees it: the guard shows the cap. None if nothing tells it."""
    card: int | None = field(default=None, compare=False)
    """The card's real size, of which a fraction that the program sets itself is meant."""

    @property
    def fraction(self) -> float | None:
        """`size` as a ratio of `total`. It is above 1 only with unified memory and without the guard."""
        return self.size / self.total if self.size and self.total else None


@dataclass(frozen=True)
class Allocator:
    """What gpu-share may ask of one allocator on one GPU. Leave out what the framework cannot do.

    These are called from any thread. They must create no context and must not wait for the framework's start.
    """

    held: Callable[[], int] | None = None
    """Bytes taken from the card, cache included."""
    live: Callable[[], int] | None = None
    """Bytes in use by the program."""
    resize: Callable[[Share], None] | None = None
    """Set the limit: called by `claim`, and again whenever the share changes. Without it the limit is final."""
    trim: Callable[[int], None] | None = None
    """Give cached memory back to the card, keeping at most this many bytes of it."""


class Budget(Protocol):
    """One framework's access to the process's budget. Devices are numbered as CUDA numbers them."""

    @property
    def capped(self) -> bool:
        """Whether any cap is set."""

    @property
    def guarded(self) -> bool:
        """Whether the guard stands in front of the driver."""

    @property
    def allow_growth(self) -> bool:
        """False if the allocator should take its whole share at the start."""

    @property
    def unified_memory(self) -> bool:
        """Whether the operator asked for managed memory."""

    def devices(self) -> range:
        """The visible GPUs, for a framework that must be configured before it lists them. May start the driver."""

    def unclaimed(self) -> list[int]:
        """GPUs on which the process has a context but no allocator has a share. Starts nothing."""

    def claim(self, device: int, allocator: Allocator, *, total: int | None = None) -> Share:
        """Take a share for an allocator that starts to use a GPU, also when there is no cap.

        `total` is the card's size according to the framework, used where no driver or NVML tells it.
        Let errors pass: they tell the user what is wrong with the cap.
        """

    def release(self, allocator: Allocator) -> None:
        """Give back the share of an allocator that no longer exists."""

    def not_enforced(self, reason: str, device: int | None = None) -> None:
        """Say that the framework's own limit does not hold. Warns, or raises under STRICT, unless the guard holds."""

    def no_gpu(self, reason: str) -> None:
        """Say that the framework runs on the CPU. Raises under REQUIRE_GPU."""

    def when(self, condition: Callable[[], bool], action: Callable[[], None]) -> None:
        """Run `action` once `condition` holds: now, or from a background thread that asks every few ms."""

    def explain(self, device: int | None, requested: int | None = None) -> str:
        """A sentence for an out-of-memory error that tells the cap from a full card. Empty without a cap."""


class Adapter:
    """Applies the budget to one framework.

    Register a subclass in the entry-point group `gpu_share.adapters`, named after the module that it watches.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget

    def before_import(self) -> None:
        """Set what the framework reads while it is imported. Not called if it is imported already."""

    def attach(self, module: ModuleType) -> None:
        """Arrange to call `claim` when the framework starts on a GPU, or now if it has. Start no CUDA."""
        raise NotImplementedError

    def scratch(self) -> contextlib.AbstractContextManager[object]:
        """Keep the allocations of a `gpu_share.scratch` block apart, so that they can be given back after it."""
        return contextlib.nullcontext()
