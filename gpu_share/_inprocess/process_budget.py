"""The process's one budget: a part for each GPU, kept in step with the control page and with what adapters report.

What is needed only once CUDA starts is imported then, so that a framework's import stays quick.
"""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gpu_share import _page
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._inprocess.give_back import GiveBack
from gpu_share._inprocess.monitor import Monitor
from gpu_share._inprocess.warn_or_raise import refuse, tell, warn_or_raise
from gpu_share._log import log
from gpu_share._page import Bound, Limits, Page
from gpu_share._page.options import Options
from gpu_share._sizes import Amount, Limit, mib
from gpu_share.adapter import Allocator, Share
from gpu_share_adapters import guard
from gpu_share_adapters.guard import GuardStatus

if TYPE_CHECKING:
    from gpu_share._caps import Cap
    from gpu_share._devices import Card
    from gpu_share._inprocess.device_budget import DeviceBudget, RegisteredAllocator
    from gpu_share._inprocess.need import NeedMeter

# How long a process may be past its cap, and how long it then has to end by itself.
_EXCESS_SECONDS, _GRACE_SECONDS = 1.0, 10.0


class ProcessBudget:
    """Everything that changes is changed under `lock`."""

    def __init__(self) -> None:
        self.options = Options(Limits(), [])
        self.guard = GuardStatus(False)
        #: The control pages that this process is under. Their limits are the ones that hold.
        self.pages: list[Page] = []
        #: False while a `scratch` block outranks POOL_RETAIN.
        self.retains = True
        #: Gives the guard a page that agrees with `retains`.
        self.renew: Callable[[], object] = lambda: None
        self._generations: list[int] = []
        #: A further limit and its source, for one test or one pytest worker.
        self.temporary_limit: tuple[int, str] | None = None
        self.devices: dict[int, DeviceBudget] = {}
        #: Why a framework's own limit does not hold, by framework and GPU (None for all).
        self.faults: dict[tuple[str, int | None], str] = {}
        #: Why a GPU has no cap although a limit is set.
        self.left_out: dict[int, str] = {}
        #: Why a framework runs on the CPU.
        self.on_cpu: dict[str, str] = {}
        self.monitor = Monitor()
        self._give_back = GiveBack(self._look_if_free)
        self._need: NeedMeter | None = None
        self._announced: set[object] = set()
        self._past_cap_since: float | None = None
        self._readings: deque[list[int | None]] = deque(maxlen=3)
        self.lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        # The parent's allocators hold nothing here, and asking them would meet a driver that refuses a fork.
        self.devices.clear()
        self._need = None

    def follow(self, pages: list[Page], options: Options, status: GuardStatus) -> None:
        """From now on the limits are those of `pages`. Without the guard, those of `options` hold too."""
        self.pages, self.options, self.guard = pages, options, status
        if options.log_level:
            log.setLevel(options.log_level.upper())

    @property
    def capped(self) -> bool:
        return bool(self.bounds())

    def bounds(self) -> list[Bound]:
        """Every limit on this process: as its pages have them, or as the options do too where it has no guard."""
        found = _page.bounds(self.pages, self.options.programs)
        if self.guard.active:
            return found
        # A page may have failed to be written, and then the options are newer than it.
        size, source = self.temporary_limit or (0, "")
        temporary = [Bound(Limit.everywhere(Amount(bytes=size)), source)] if size else []
        return list(dict.fromkeys([*found, *self.options.limits.bounds(self.options.programs), *temporary]))

    def cap(self, device: int, card: Card) -> Cap | None:
        """The cap on a GPU. Raises SettingsError if it cannot work there."""
        from gpu_share._caps import cap_by

        cap = cap_by(self.bounds(), self.options, device, card, guarded=self.guard.active)
        state = guard.state(device) if self.guard.active else None
        if cap and state and state.limit and state.limit < min(cap.size, state.total):
            return cap._replace(size=state.limit, source="a cap that was exported inside the job")
        return cap

    def set_retains(self, retains: bool) -> None:
        """The guard holds pools at POOL_RETAIN whoever asks otherwise, so it must be told when to let go."""
        if retains != self.retains and self.guard.active and self.options.pool_retain:
            self.retains = retains
            self.renew()

    def claim(self, framework: str, device: int, allocator: Allocator, total: int | None) -> Share:
        with self.lock:
            gpu = self.devices.get(device) or self._open(device, total)
            registered = gpu.register(framework, allocator)
            try:
                self._settle(gpu, registered)
                self._announce_claim(gpu, registered)
                self.audit()
            except BaseException:
                gpu.allocators.remove(registered)
                raise
            if self.guard.active and registered.hints.give_back:
                self._give_back.add(registered.hints)
            if self.guard.active and registered.hints.most_live and self.options.keeps_history:
                self._meter_need()
            self._keep_watch()
            return registered.share or Share(None, total)

    def release(self, allocator: Allocator) -> None:
        with self.lock:
            self._give_back.remove(allocator)
            for gpu in self.devices.values():
                gpu.allocators[:] = [t for t in gpu.allocators if t.allocator is not allocator]
                gpu.divide()

    def refresh(self) -> None:
        """Bring every allocator in line with the limits, which may have changed."""
        with self.lock:
            self._generations = [page.generation for page in self.pages]
            for gpu in self.devices.values():
                self._settle(gpu)
            self._keep_watch()

    def audit(self) -> None:
        """Raise for a bad setting on the page, and for a cap that does not hold. A mere warning is given once."""
        with self.lock:
            if self.pages and (mistake := self.pages[0].limits.mistake(self.options.programs)):
                raise SettingsError(mistake)
            for key, message in self.failures():
                from gpu_share._inprocess import cards

                if not (self.guard.active or self.options.lenient or cards.absent()):
                    refuse(self.options, message)
                elif self.options.strict or self.first_time(key):
                    warn_or_raise(self.options, message)

    def failures(self) -> Iterator[tuple[object, str]]:
        """Each way in which a cap does not hold now: a key to know it by, and a message."""
        if not self.capped:
            return
        if not self.guard.active:
            for (framework, device), reason in self.faults.items():
                where = "" if device is None else f" on GPU {device}"
                yield (framework, device, reason), f"the cap is not enforced for {framework}{where}: {reason}"
        for device, gpu in self.devices.items():
            if breach := gpu.breach():
                cap = mib(gpu.cap.size if gpu.cap else None)
                yield (device, breach[0]), f"the cap of {cap} on GPU {device} is not enforced: {breach[1]}"

    def first_time(self, key: object) -> bool:
        """Whether this is the first mention of `key`, so that nothing is said twice."""
        is_new = key not in self._announced
        self._announced.add(key)
        return is_new

    def _open(self, device: int, total: int | None) -> DeviceBudget:
        from gpu_share._inprocess import cards
        from gpu_share._inprocess.device_budget import DeviceBudget

        card = cards.find(device, total) or cards.UNKNOWN
        self.devices[device] = gpu = DeviceBudget(device, card)
        return gpu

    def _settle(self, gpu: DeviceBudget, starting: RegisteredAllocator | None = None) -> None:
        gpu.cap, gpu.guarded = self.cap(gpu.device, gpu.card), self.guard.active
        gpu.follows_overhead = not self.guard.active and self.options.overhead is None
        gpu.refuse_false_oversubscription(self.options._describe("unified_memory"))
        if starting and starting.hints.reserve is not None:
            gpu.measure_context()
        gpu.divide()

    def refuse_left_out(self, device: int) -> None:
        """For a GPU to which no limit gives a size. It raises SettingsError, or under STRICT=false warns."""
        sources = " and ".join(bound.source for bound in self.bounds())
        self.left_out[device] = reason = (
            f"{sources} leaves it out; begin the limit with a size for the other GPUs, as in 100%,0=2GiB, "
            "or hide them with CUDA_VISIBLE_DEVICES"
        )
        if not self.options.lenient:
            raise SettingsError(f"GPU {device} has no cap: {reason}")
        if self.first_time((device, reason)):
            warn_or_raise(self.options, f"GPU {device} has no cap: {reason}")

    def _announce_claim(self, gpu: DeviceBudget, registered: RegisteredAllocator) -> None:
        cap, device = gpu.cap, gpu.device
        if cap is None:
            if self.capped:
                self.refuse_left_out(device)
        elif self.first_time((device, "capped")):
            told = f"memory on GPU {device} is capped at {mib(cap.size)} by {cap.source}"
            if not (gpu.is_exact and registered.hints.retries):  # otherwise it gets all that is left
                share = mib(registered.share.size if registered.share else None)
                told += f"; {registered.framework} may allocate {share} of that"
            log.info("%s%s", told, "" if self.guard.active else f"; the guard is off: {self.guard.reason}")

    def _meter_need(self) -> None:
        from gpu_share._inprocess.need import NeedMeter

        if not self._need:
            self._need = NeedMeter(self.devices, self.lock, lambda: self.pages)
            self._need.keep_looking(until=lambda: self._give_back.is_running)

    def _keep_watch(self) -> None:
        if self._needs_watching():
            self.monitor.add(self._watch)
        if self.pages and self.devices and not self._give_back.is_running:
            self.monitor.add(self.follow_pages)

    def follow_pages(self) -> bool:
        """Pass on to the allocators what has been changed from outside. The guard needs no telling."""
        if self._generations != [page.generation for page in self.pages]:
            try:
                self.refresh()
            except GpuShareError as error:
                tell(str(error))
        return bool(self.devices)

    def _look_if_free(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self.follow_pages()
                if self._need:
                    self._need.look()
            finally:
                self.lock.release()

    def _needs_watching(self) -> bool:
        return any(self._has_moving_shares(gpu) for gpu in self.devices.values() if gpu.cap)

    def _has_moving_shares(self, gpu: DeviceBudget) -> bool:
        if gpu.is_exact:
            return any(each.allocator.resize and not each.hints.retries for each in gpu.allocators)
        return len(gpu.allocators) >= (2 if self.guard.active else 1)

    def _watch(self) -> bool:
        with self.lock:
            # Asking an allocator holds the GIL, so that is spared while the cards show no change. Three equal
            # readings come first, since an overhead counts only when it has been measured twice.
            self._readings.append([gpu.used() for gpu in self.devices.values()])
            self._stop_if_past_cap()
            if None not in self._readings[-1] and self._readings.count(self._readings[-1]) == 3:
                return self._needs_watching()
            for gpu in self.devices.values():
                gpu.measure_overhead()
                gpu.divide()
            for key, message in self.failures():
                if self.first_time(key):
                    try:
                        warn_or_raise(self.options, message)
                    except (GpuShareError, Warning) as error:  # this thread cannot stop the program
                        tell(str(error), logging.ERROR)
            return self._needs_watching()

    def _stop_if_past_cap(self) -> None:
        """A process that has a page is stopped by its job's supervisor. One that has none must stop itself."""
        pairs = zip(self.devices.values(), self._readings[-1])
        past = [(gpu, gpu.cap, used) for gpu, used in pairs if gpu.cap and used and used > gpu.cap.size]
        if not past or self.pages or self.options.lenient:
            self._past_cap_since = None
        elif self._past_cap_since is None:
            self._past_cap_since = time.monotonic()
        elif time.monotonic() - self._past_cap_since > _EXCESS_SECONDS and self.first_time("stopping"):
            gpu, cap, used = past[0]
            tell(
                f"this process holds {mib(used)} on GPU {gpu.device}, past its cap of {mib(cap.size)} by "
                f"{cap.source}, so it is stopped. To let it run on, set GPU_SHARE_STRICT=false",
                logging.ERROR,
            )
            killer = threading.Timer(_GRACE_SECONDS, os._exit, [128 + signal.SIGTERM])
            killer.daemon = True
            killer.start()
            os.kill(os.getpid(), signal.SIGTERM)
