"""The process's one runtime, and the order in which it starts."""

import atexit
import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType

from gpu_share import _budget, _devices, _host_memory, _import_hook, _registry, _settings
from gpu_share._devices import cuda_driver
from gpu_share._errors import GpuShareError, NotEnforcedError, SettingsError
from gpu_share._log import log
from gpu_share._runtime import cards, children, complaints, guarding, pools
from gpu_share._runtime.books import Books
from gpu_share._runtime.link import Link
from gpu_share._settings import Settings, describe
from gpu_share.adapter import Adapter


class Runtime:
    """Starts in two steps: `prepare` must precede the driver's loading, and `apply` a framework's start."""

    def __init__(self) -> None:
        self._books: Books | None = None
        self._applied = self._standing_by = False
        self._environment: dict[str, str] | None = None
        self.frameworks: dict[str, str] = {}
        self.adapters: dict[str, Adapter] = {}
        self.attached: list[Adapter] = []
        self.host_memory: _host_memory.HostLimit | None = None
        self._new_lock()
        atexit.register(self._mention_unknown_use)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    @property
    def books(self) -> Books:
        """The books, after applying the settings if the program has not."""
        with self._lock:
            return self._books if self._books and self._applied else self.apply({})

    def prepare_once(self) -> None:
        """`prepare` for the start-up hook, unless that is done. Waits for another thread that is doing it."""
        books = self._books or self.prepare({})
        # Without a driver there may be nothing to cap; a framework's import will tell.
        if not (self._applied or books.guard.no_driver):
            _insist(books)

    def adopt(self) -> None:
        """Take on a parent's settings. A worker that stays off the GPU is not held to the cards."""
        with self._lock:
            books = self.prepare({})
            if any(map(sys.modules.get, self.frameworks or _registry.adapters())):
                self.apply({})
            else:
                self._watch_frameworks(books)

    def prepare(self, arguments: Mapping[str, object]) -> Books:
        """Read the settings, load the guard and limit host RAM. Touches neither NVML nor a framework."""
        with self._lock:
            if self._books and not arguments and self._environment == _our_variables():
                return self._books
            self._applied = False
            return self._put_in_force(_settings.load(arguments=arguments))

    def stand_by(self) -> Books:
        """`prepare` afresh, and load the guard even without a cap, for a process whose caps come later."""
        with self._lock:
            self._standing_by, self._environment = True, None
            return self.prepare({})

    def _put_in_force(self, settings: Settings) -> Books:
        if _settings.given(settings, "log_level"):
            log.setLevel(settings.log_level.upper())
        books = self._books or Books(settings, guarding.GuardStatus(False))
        with books.lock:
            books.settings = settings
            ceiling = books.ceiling[0] if books.ceiling else None
            books.guard = guarding.guard_this_process(settings, ceiling, idle=self._standing_by)
        children.bequeath(settings)
        self._limit_host_memory(settings)
        self._books, self._environment = books, _our_variables()
        return books

    def apply(self, arguments: Mapping[str, object]) -> Books:
        """Cap this process and its children, from now on."""
        with self._lock:
            earlier = self._books.settings if self._books and self._applied else None
            try:
                books = self._enforce(self.prepare(arguments))
            except SettingsError:
                if earlier and arguments:  # a refused cap must not displace the one that was in force
                    self._enforce(self._put_in_force(earlier))
                raise
            self._watch_frameworks(books)
            books.audit()
            return books

    def _enforce(self, books: Books) -> Books:
        if not self._applied:
            _insist(books)
            if (placed := _take_a_place(books.settings)) is not books.settings:
                self._put_in_force(placed)
            _check_cards(books)
            books.refresh()
            pools.keep_retention(books)
            self._applied = True
        return books

    @contextlib.contextmanager
    def tightened(self, size: int, source: str) -> Iterator[Books]:
        """Lower the cap on every GPU to `size` for a while. It never raises a cap, and it nests.

        Nothing is announced here: the caller reads `Books.failures` and decides what they mean.
        """
        books = self.books
        earlier = books.ceiling
        try:
            self._set_ceiling(books, min(filter(None, [earlier, (size, source)])))
            _check_cards(books)
            yield books
        finally:
            self._set_ceiling(books, earlier)

    def _set_ceiling(self, books: Books, ceiling: tuple[int, str] | None) -> None:
        with books.lock:
            books.ceiling = ceiling
            # Also where the guard came too late for this process: children are guarded all the same.
            guarding.guard_this_process(books.settings, ceiling[0] if ceiling else None, idle=True)
            books.refresh()

    def _mention_unknown_use(self) -> None:
        """Without the guard, nothing sees a program that has no adapter start on a GPU. Its context tells."""
        books = self._books
        if books is None or books.guard.active or not books.capped or books.accounts or self.adapters:
            return
        if any(map(cuda_driver.has_context, range(cuda_driver.count() or 0))):
            complaints.tell(
                "the cap was not enforced: this program used a GPU without a framework that has an adapter, "
                f"and that needs the guard: {books.guard.reason}"
            )

    def _limit_host_memory(self, settings: Settings) -> None:
        if settings.host_memory_limit:
            try:
                self.host_memory = _host_memory.limit_this_process(settings.host_memory_limit)
            except NotEnforcedError as error:
                complaints.not_enforced(settings, str(error).rstrip("."))

    def _watch_frameworks(self, books: Books) -> None:
        if self.frameworks:
            return
        self.frameworks = _registry.adapters()
        children.reach_multiprocessing()
        errors = []  # raised last, so that one framework's error leaves no other unwatched
        for name in self.frameworks:
            try:
                self._watch(name, books)
            except GpuShareError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _watch(self, name: str, books: Books) -> None:
        link = Link(name, books)

        def before() -> None:
            self.apply({})
            with _reporting_failure(link):
                self._adapter(name, link).before_import()

        def after(module: ModuleType) -> None:
            with _reporting_failure(link):
                adapter = self._adapter(name, link)
                adapter.attach(module)
                self.attached.append(adapter)

        if sys.modules.get(name) is None:
            _import_hook.before_import(name, before)
        _import_hook.after_import(name, after)

    def _adapter(self, name: str, link: Link) -> Adapter:
        if name not in self.adapters:
            module, _, attribute = self.frameworks[name].partition(":")
            self.adapters[name] = getattr(importlib.import_module(module), attribute)(link)
        return self.adapters[name]


@contextlib.contextmanager
def _reporting_failure(link: Link) -> Iterator[None]:
    """An adapter that meets a release it does not know must not break the import, nor fail silently."""
    try:
        yield
    except (GpuShareError, Warning):
        raise
    except Exception as error:
        log.debug("the adapter failed", exc_info=True)
        link.not_enforced(f"its adapter failed with {type(error).__name__}: {error}")


def _insist(books: Books) -> None:
    """Raise every time, but warn only once, that a setting lacks the guard."""
    settings = books.settings
    if settings.strict or settings.guard == "on" or books.first_time((settings.job_limit, books.guard)):
        guarding.insist(settings, books.guard)


def _our_variables() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key.upper().startswith("GPU_SHARE_")}


def _take_a_place(settings: Settings) -> Settings:
    """Join the reservation that this process was started in, or make one under RESERVE."""
    if not (settings.reserve or "_GPU_SHARE_RESERVATIONS" in os.environ):
        return settings
    from gpu_share import _ledger

    return settings if _ledger.rejoin() or not settings.reserve else _ledger.reserve_for_process(settings)


def _check_cards(books: Books) -> None:
    """Refuse now what would otherwise be refused only when a framework starts."""
    settings = books.settings
    if settings.require_gpu and sys.platform != "darwin" and cards.absent():
        raise GpuShareError(
            f"no GPU is visible, and {describe(settings, 'require_gpu')} forbids running on the CPU; "
            "see `gpu-share devices` for the reason"
        )
    if (books.capped or settings.pool_retain) and _devices.order_is_certain():
        for index, card in enumerate(_devices.visible()):
            if _budget.cap(settings, index, card, books.ceiling) is None and card.total:
                _budget.retained(settings, card.total)


runtime = Runtime()
