"""What our own adapters tell the budget beyond the public protocol."""

from collections.abc import Callable
from dataclasses import dataclass

from gpu_share._sizes import MIB
from gpu_share.adapter import Allocator, Share

# What each framework's libraries take beside the context. `benchmarks/smallest_caps.py reserves` measures it.
TENSORFLOW_RESERVE = 192 * MIB
JAX_RESERVE = 224 * MIB
ONNX_RUNTIME_RESERVE = 192 * MIB
_FOR_LIBRARIES = 384 * MIB


@dataclass(frozen=True)
class OwnAllocator(Allocator):
    """These matter only where the guard measures the overhead."""

    #: When the driver refuses, it frees its cache and tries again. So it needs no limit below the cap.
    retries: bool = False
    #: For a limit that is final: the bytes to leave beside the context for the libraries that it starts later.
    reserve: int | None = None
    #: Frees the cache, on another thread, while the program is inside a call that the guard would have to refuse.
    give_back: Callable[[], None] | None = None
    #: Part of the path of the libraries that hold its lock. It is not asked for a call that comes from them.
    library: str | None = None


def fill_size(share: Share, held: int, free: Callable[[], int]) -> int:
    """What ALLOW_GROWTH=false takes in advance. Of a whole cap, the first libraries would take it all back."""
    is_whole_cap = share.size and share.size == share.total
    return free() - _FOR_LIBRARIES if is_whole_cap else (share.size or 0) - held
