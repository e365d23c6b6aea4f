"""Settings and cards in, caps and shares out. Pure: nothing here touches a driver or a framework."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpu_share._devices import Card
from gpu_share._errors import OversubscriptionError, SettingsError
from gpu_share._settings import Settings, describe, variable
from gpu_share._sizes import KIB, MIB, Amount, Limit, mib, spell

# A context holds a stack for every thread that the card can keep resident: 518 MiB for an H100's 270,336.
_CONTEXT_PER_THREAD = 2 * KIB
_UNKNOWN_CONTEXT = 512 * MIB
# Kernels of the framework, cuBLAS, cuDNN, cuFFT and cuSOLVER added 348 MiB on an H100.
LIBRARIES = 384 * MIB
LEAST_SHARE = 32 * MIB


@dataclass(frozen=True)
class Cap:
    """What nvidia-smi may show for this process on one GPU."""

    size: int
    overhead: int
    source: str


@dataclass(frozen=True)
class Holder:
    """An allocator as the division sees it: what it holds, and its limit if that is final."""

    held: int
    final_limit: int | None = None


def estimate_overhead(card: Card) -> int:
    """What the context and the libraries will take on this card, outside any allocator."""
    context = card.resident_threads * _CONTEXT_PER_THREAD if card.resident_threads else _UNKNOWN_CONTEXT
    return context + LIBRARIES


def least_cap(overhead: int) -> int:
    """The smallest cap that works beside this overhead, rounded up to whole MiB."""
    return -(-(overhead + LEAST_SHARE) // MIB) * MIB


def limits(settings: Settings) -> dict[str, Limit]:
    """Every limit that bounds one process, by its field."""
    fraction = settings.memory_fraction and Limit.everywhere(Amount(ratio=settings.memory_fraction))
    fields = {
        "memory_limit": settings.memory_limit,
        "memory_fraction": fraction,
        "job_limit": settings.job_limit,
    }
    return {field: limit for field, limit in fields.items() if limit}


def describe_limits(settings: Settings) -> str:
    """Every limit that is set, with its source, for a message."""
    return " and ".join(describe(settings, field) for field in limits(settings))


def cap(
    settings: Settings, index: int, card: Card, temporary_limit: tuple[int, str] | None = None
) -> Cap | None:
    """The lowest limit on a GPU; None if it has none, or only a ratio of an unknown size.

    `temporary_limit` is one more limit and its source. Raises SettingsError if the cap cannot work on this card.
    """
    candidates = [*_sizes(settings, index, card), *([temporary_limit] if temporary_limit else [])]
    if not candidates:
        return None
    size, source = min(candidates)
    overhead = estimate_overhead(card) if settings.overhead is None else settings.overhead
    found = Cap(size, overhead, source)
    _refuse_above_card(settings, found, index, card)
    _refuse_below_overhead(found, index)
    retained(settings, found.size)
    return found


def retained(settings: Settings, room: int) -> int | None:
    """POOL_RETAIN in bytes, given the cap (or the card's size where there is no cap)."""
    if settings.pool_retain is None:
        return None
    if (size := settings.pool_retain.of(room)) > room:
        raise SettingsError(
            f"{describe(settings, 'pool_retain')} is more than the {mib(room)} that this process may use; "
            "write a smaller size, or a percent such as 50%"
        )
    return size


def divide(pool: int, holders: Sequence[Holder], *, guarded: bool) -> list[int]:
    """Limits for the allocators that share `pool` bytes.

    Without the guard the limits themselves must add up, so the spare room is split evenly. With it, or when
    final limits leave nothing, each may take whatever the others do not hold, and the sum may pass `pool`.
    """
    flexible = [holder for holder in holders if holder.final_limit is None]
    left = pool - sum(holder.final_limit or 0 for holder in holders)
    spare = left - sum(holder.held for holder in flexible)
    split = not guarded and spare >= 0 and left >= LEAST_SHARE * len(flexible)
    free = pool - sum(holder.held for holder in holders)

    def limit(holder: Holder) -> int:
        if holder.final_limit is not None:
            return holder.final_limit
        # Never zero, which several frameworks read as "unlimited".
        return max(holder.held + (spare // len(flexible) if split else free), 2 * MIB)

    return [limit(holder) for holder in holders]


def _sizes(settings: Settings, index: int, card: Card) -> Iterator[tuple[int, str]]:
    for field, limit in limits(settings).items():
        amount = limit.amount(index, card.uuid)
        if amount and (amount.bytes or card.total):
            yield amount.of(card.total or 0), describe(settings, field)


def _refuse_above_card(settings: Settings, found: Cap, index: int, card: Card) -> None:
    if card.total is not None and found.size > card.total and not settings.unified_memory:
        raise OversubscriptionError(
            f"{found.source} is more than the {mib(card.total)} of GPU {index} ({card.name}); write "
            f"{spell(card.total // MIB * MIB)} or less, or set {variable('unified_memory')}=true to let memory "
            "spill into host RAM"
        )


def _refuse_below_overhead(found: Cap, index: int) -> None:
    least = least_cap(found.overhead)
    if found.size < least:
        raise SettingsError(
            f"{found.source} gives {mib(found.size)} on GPU {index}, which is below the overhead: the context and "
            f"libraries take about {mib(found.overhead)}. The least that works is {least // MIB}MiB; if this "
            f"program needs less for them, say so in {variable('overhead')}"
        )
