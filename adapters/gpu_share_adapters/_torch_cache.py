"""PyTorch's cache of freed blocks: reading it, filling it, and giving it back."""

import contextlib
import gc
import os
import re
from collections.abc import Iterator
from typing import Any

from gpu_share._log import log
from gpu_share._sizes import MIB, mib

_CONFIGURATIONS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SEGMENT = 2 * MIB
_WORTH_A_SEARCH = 32 * MIB

_open_blocks = 0


def backend(torch: Any) -> str:
    """`native`, `cudaMallocAsync`, or the name of an allocator that the program plugged in."""
    return str(torch._C._cuda_getAllocatorBackend())


class Cache:
    """One GPU's part of the cache. Calls go to `torch._C`, since the public ones wait for PyTorch's start."""

    def __init__(self, torch: Any, index: int) -> None:
        self._torch, self._index = torch, index

    def held(self) -> int:
        return self._statistic("reserved_bytes")

    def live(self) -> int:
        return self._statistic("allocated_bytes")

    def peak(self) -> int:
        return self._statistic("reserved_bytes", "peak")

    def trim(self, keep: int) -> None:
        """Release the cache. PyTorch releases all or nothing, so what is to be kept is taken again."""
        before = self.held()
        if before - self.live() <= keep:
            return
        self._torch._C._cuda_emptyCache()
        if self.held() - self.live() > keep + _WORTH_A_SEARCH and not self._has_graphs():
            # cuBLAS's workspace is cut from whichever block was free, and pins all of it. A graph may point at it.
            self._torch._C._cuda_clearCublasWorkspaces()
            self._torch._C._cuda_emptyCache()
        self.fill(min(before - self.held(), keep - (self.held() - self.live())))

    def most_live(self) -> int:
        """Active rather than allocated: a freed block that another stream still reads cannot be reused."""
        return int(self._torch._C._cuda_memoryStats(self._index)["active_bytes"]["all"]["peak"])

    def fill(self, size: int) -> None:
        """Take `size` bytes from the card into the cache."""
        size -= size % _SEGMENT
        if size < 10 * MIB:  # a smaller request would take a whole 20 MiB block
            return
        cuda, is_unused = self._torch.cuda, not self.most_live()
        try:
            cuda.caching_allocator_delete(cuda.caching_allocator_alloc(size, self._index))
            if is_unused:  # or the block would count as the program's need
                self._torch._C._cuda_resetPeakMemoryStats(self._index)
        except cuda.OutOfMemoryError:
            log.warning(
                "PyTorch could not take %s of GPU %d in advance; it takes it as needed",
                mib(size),
                self._index,
            )

    def _statistic(self, name: str, when: str = "current") -> int:
        if not self._torch._C._cuda_hasPrimaryContext(self._index):
            return 0
        return int(self._torch._C._cuda_memoryStats(self._index)[name]["all"][when])

    def _has_graphs(self) -> bool:
        return any(issubclass(type(thing), self._torch.cuda.CUDAGraph) for thing in gc.get_objects())


@contextlib.contextmanager
def separate_pages(torch: Any) -> Iterator[None]:
    """Serve allocations from expandable segments, apart from the earlier cache.

    Those are released page by page, so a small result that outlives the block does not pin the large
    temporary it was cut from. A MemPool could do neither that nor free its cache when it meets the cap.
    """
    global _open_blocks
    own = _own_configuration(torch)
    if _open_blocks or backend(torch) != "native" or re.search(r"expandable_segments\s*:\s*True", own):
        yield
        return
    _open_blocks += 1
    _configure(torch, own, expandable=True)
    try:
        yield
    finally:
        _configure(torch, own, expandable=False)
        _open_blocks -= 1


def _own_configuration(torch: Any) -> str:
    current = getattr(torch._C, "_accelerator_getAllocatorSettings", None)
    return str((current and current()) or next(filter(None, map(os.environ.get, _CONFIGURATIONS)), ""))


def _configure(torch: Any, own: str, *, expandable: bool) -> None:
    """Each call resets the options that it does not name, so the program's own are named again."""
    setter = (
        getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        or torch.cuda.memory._set_allocator_settings
    )
    rest = re.sub(r"expandable_segments\s*:\s*\w+\s*,?", "", own).strip(", ")
    setter(",".join(filter(None, [rest, f"expandable_segments:{expandable}"])))
