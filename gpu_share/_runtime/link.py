"""The `Budget` that an adapter is given: the books, as one framework sees them."""

from collections.abc import Callable

from gpu_share._devices import cuda_driver
from gpu_share._errors import GpuShareError
from gpu_share._log import log
from gpu_share._runtime import cards, diagnosis, pools
from gpu_share._runtime.books import Books
from gpu_share._settings import describe
from gpu_share.adapter import Allocator, Share


class Link:
    """Implements `gpu_share.adapter.Budget`."""

    def __init__(self, framework: str, books: Books) -> None:
        self._framework = framework
        self._books = books

    @property
    def capped(self) -> bool:
        return self._books.capped

    @property
    def guarded(self) -> bool:
        return self._books.guard.active

    @property
    def allow_growth(self) -> bool:
        return self._books.settings.allow_growth

    @property
    def unified_memory(self) -> bool:
        return self._books.settings.unified_memory

    def devices(self) -> range:
        cuda_driver.start()
        return range(cards.count())

    def unclaimed(self) -> list[int]:
        started = range(cuda_driver.count() or 0)
        return [
            device
            for device in started
            if cuda_driver.has_context(device) and device not in self._books.accounts
        ]

    def claim(self, device: int, allocator: Allocator, *, total: int | None = None) -> Share:
        share = self._books.claim(self._framework, device, allocator, total)
        self._books.on_cpu.pop(self._framework, None)  # ONNX Runtime chooses anew for each session
        pools.keep_retention(self._books)
        return share

    def release(self, allocator: Allocator) -> None:
        self._books.release(allocator)

    def not_enforced(self, reason: str, device: int | None = None) -> None:
        with self._books.lock:
            self._books.faults[self._framework, device] = reason
        self._books.audit()

    def no_gpu(self, reason: str) -> None:
        books = self._books
        books.on_cpu[self._framework] = reason
        message = f"{self._framework} runs on the CPU: {reason}"
        if books.settings.require_gpu:
            raise GpuShareError(f"{message}. Stopping because of {describe(books.settings, 'require_gpu')}")
        if books.capped and books.first_time(message):
            log.info("%s", message)

    def when(self, condition: Callable[[], bool], action: Callable[[], None]) -> None:
        def still_waiting() -> bool:
            if not condition():
                return True
            action()
            return False

        if still_waiting():
            self._books.monitor.add(still_waiting)

    def explain(self, device: int | None, requested: int | None = None) -> str:
        return diagnosis.explain(self._books, self._framework, device, requested)
