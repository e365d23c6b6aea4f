"""Memory that pools keep for reuse: how much, giving it back, and keeping it for one phase."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

from gpu_share import _budget
from gpu_share._devices import cuda_driver
from gpu_share._devices.cuda_driver import Pool
from gpu_share._log import log
from gpu_share._runtime import cards, guarding
from gpu_share._runtime.books import Books
from gpu_share._settings import describe
from gpu_share._sizes import Amount
from gpu_share.adapter import Adapter

_KEEP_ALL = 2**64 - 1

# The retention of each open `scratch` block. While there is one, it outranks POOL_RETAIN.
_scratches: list[Amount | None] = []
# Each pool's threshold from before the outermost block.
_thresholds: dict[int, int] = {}
_tasks: "weakref.WeakKeyDictionary[Books, Callable[[], bool]]" = weakref.WeakKeyDictionary()


def retention(books: Books, device: int) -> int | None:
    """POOL_RETAIN for a GPU in bytes, or None if it is not set."""
    return _budget.retained(books.settings, _room(books, device)) if books.settings.pool_retain else None


def cached(books: Books, device: int) -> int | None:
    """Bytes that this process holds on a GPU for reuse, or None if nothing tells."""
    account = books.accounts.get(device)
    allocators = [tenant.allocator for tenant in account.tenants] if account else []
    amounts = [max(0, a.held() - a.live()) for a in allocators if a.held and a.live]
    pool = Pool.of(device) if cuda_driver.has_context(device) else None
    # An allocator may be a view of the driver's pool, so the two cannot be added.
    size = max(sum(amounts), pool.cached() if pool else 0)
    is_known = len(amounts) == len(allocators) and bool(amounts or pool)
    return size if size or is_known else None


def keep_retention(books: Books) -> None:
    """Hold each pool at the retention in force, which frameworks overwrite when they start on a GPU."""

    def task() -> bool:
        with books.lock:
            _set_thresholds(books)
            return bool(_scratches or (books.settings.pool_retain and not books.guard.active))

    if _tasks.setdefault(books, task)():
        books.monitor.add(_tasks[books])


def trim(books: Books, keep: Callable[[int], int] | None = None) -> int:
    """Give cached memory back, keeping `keep(device)` bytes or else POOL_RETAIN. Returns the bytes freed."""
    with books.lock:
        devices = {*_devices_in_use(), *books.accounts}
        return sum(_trim_device(books, d, keep(d) if keep else retention(books, d) or 0) for d in devices)


@contextlib.contextmanager
def scratch(books: Books, adapters: Iterable[Adapter], retain: Amount | None) -> Iterator[None]:
    """Let pools keep `retain` (None: everything) inside the block, and afterwards only what they kept before."""
    with books.lock:
        before = {device: cached(books, device) or 0 for device in _devices_in_use()}
        _scratches.append(retain)
        _tell_guard(books)
    try:
        with contextlib.ExitStack() as stack:
            for adapter in adapters:
                stack.enter_context(adapter.scratch())
            keep_retention(books)
            yield
    finally:
        with books.lock:
            # The last such block: an outer one may have the same retention.
            del _scratches[max(i for i, other in enumerate(_scratches) if other == retain)]
            _tell_guard(books)
            _set_thresholds(books)
            # An enclosing block goes on reusing what it had cached.
            trim(books, (lambda device: before.get(device, 0)) if _scratches else None)


def _tell_guard(books: Books) -> None:
    """The guard holds pools at POOL_RETAIN whoever asks otherwise, so it must let go during a block."""
    if books.guard.active and books.settings.pool_retain:
        settings = books.settings.model_copy(update={"pool_retain": None}) if _scratches else books.settings
        guarding.guard_this_process(settings, books.ceiling[0] if books.ceiling else None, idle=True)


def _room(books: Books, device: int) -> int:
    card = cards.find(device)
    cap = books.cap(device, card) if card else None
    return cap.size if cap else (card.total or 0) if card else 0


def _devices_in_use() -> list[int]:
    return [device for device in range(cuda_driver.count() or 0) if cuda_driver.has_context(device)]


def _set_thresholds(books: Books) -> None:
    if not (_scratches or _thresholds or books.settings.pool_retain):
        return
    for device in _devices_in_use():
        if pool := Pool.of(device):
            wanted = _threshold(books, device, pool)
            if wanted is not None and wanted != pool.threshold:
                pool.threshold = wanted
        elif books.settings.pool_retain and not books.guard.active and books.first_time((device, "no pools")):
            log.warning(
                "%s has no effect on GPU %d, which has no memory pools; unset it for this GPU",
                describe(books.settings, "pool_retain"),
                device,
            )


def _threshold(books: Books, device: int, pool: Pool) -> int | None:
    if _scratches:
        _thresholds.setdefault(device, pool.threshold)
        return _scratches[-1].of(_room(books, device)) if _scratches[-1] else _KEEP_ALL
    earlier, asked = _thresholds.pop(device, None), retention(books, device)
    return earlier if asked is None else asked


def _trim_device(books: Books, device: int, keep: int) -> int:
    account = books.accounts.get(device)
    tenants = account.tenants if account else []
    cuda_driver.synchronize(device)
    freed, left = 0, keep
    for tenant in tenants:
        allocator = tenant.allocator
        if allocator.trim and account:
            held = allocator.held or account.used  # ONNX Runtime's arena can be trimmed but not read
            before = held() or 0
            allocator.trim(left)
            after = held() or 0
            freed += max(0, before - after)
            left = max(0, left - (after - allocator.live())) if allocator.live else left
        elif books.first_time((tenant.framework, "no trim")):
            log.info("%s cannot give cached memory back before the process ends", tenant.framework)
    if cuda_driver.has_context(device) and (pool := Pool.of(device)):
        before = pool.cached()
        pool.trim(keep)
        freed += max(0, before - pool.cached())
    return freed
