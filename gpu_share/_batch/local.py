"""The engine that runs jobs on this machine, each under a reservation in the ledger."""

import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from signal import SIGKILL

from gpu_share import _devices, _launch, _ledger
from gpu_share._batch import host_limited, orphan_killer
from gpu_share._batch.executor import Attempt, Ending, RoundRobin
from gpu_share._batch.plans import Ceiling, Plan
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._ledger import Request, Reservation, usage
from gpu_share._ledger.folder import BusyError
from gpu_share._process import REFUSAL_FILE
from gpu_share._settings import Settings

_SHELL = ("/bin/sh", "-c")
_PUBLISH_SECONDS = 1
_PATIENCE_SECONDS = 2


@dataclass(frozen=True)
class _Running:
    process: "subprocess.Popen[bytes]"
    reservation: Reservation | None
    since: float


class LocalExecutor:
    """See `Engine`. Jobs start in `folder`, by default the current one."""

    def __init__(
        self,
        settings: Settings,
        *,
        policy: str = "spread",
        environ: Mapping[str, str] = os.environ,
        folder: str | None = None,
    ) -> None:
        self.obstacle = ""
        self._environ, self._policy, self._folder = dict(environ), policy, folder
        self._hold: Sequence[int] = ()
        self._inside = _ledger.rejoin(environ)
        self._ledger = _ledger.Ledger(settings.state_dir, environ)
        self._needs: dict[Plan, Request | None] = {}
        self._round_robin = RoundRobin()
        self._ticket: _ledger.Ticket | None = None
        self._running: dict[Attempt, _Running] = {}
        self._exits: queue.SimpleQueue[tuple[Attempt, Ending]] = queue.SimpleQueue()
        self._orphan_killer: orphan_killer.OrphanKiller | None = None
        self._published = time.monotonic()

    def hold(self, descriptor: int) -> None:
        """Keep a descriptor open until every job has stopped, even if this process is killed."""
        self._hold = (descriptor,)

    def check(self, plan: Plan) -> None:
        if plan not in self._needs:
            need = _ledger.request(plan.settings, policy=self._policy, environ=self._environ)
            if need and self._inside and not plan.explicit:  # as with `run`, it just shares the reservation
                need = replace(need, sizes=dict.fromkeys(need.sizes, 0))
            self._needs[plan] = need

    def width(self, *, capped: bool) -> int:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return max(len(_devices.allowed(self._environ)), cores if capped else 1)

    def ceiling(self) -> Ceiling:
        """A card less what processes outside the ledger hold, or a rerun would wait for them to end."""
        entries = self._ledger.entries()
        around = [
            e.record.sizes for e in entries if e.name in self._ledger.outer and any(e.record.sizes.values())
        ]
        ceilings = []
        for card in _devices.allowed(self._environ):
            space = usage.survey(card, entries).space
            size = min((sizes.get(card.uuid, 0) for sizes in around), default=space.total - space.outside)
            ceilings.append(Ceiling(size, space.total))
        return max(ceilings, key=lambda ceiling: ceiling.size, default=Ceiling(0, 0))

    def offer(self, attempt: Attempt) -> bool:
        try:
            self._ticket = self._ticket or self._enqueue(attempt)
            reservation = self._ticket.poll(_PATIENCE_SECONDS) if self._ticket else None
        except BusyError as error:  # to wait in there would make us deaf to Ctrl-C
            self.obstacle = str(error)
            return False
        except SettingsError as error:  # it cannot fit in the reservation around us; other jobs may
            self._leave_queue()
            attempt.note(str(error))
            self._exits.put((attempt, Ending(None, problem=str(error))))
            return True
        except GpuShareError:
            self._leave_queue()
            raise
        if self._ticket and not reservation:
            self.obstacle = self._ticket.reason
            return False
        self._ticket, self.obstacle = None, ""
        try:
            self._start(attempt, reservation)
        except BaseException:
            if reservation:
                reservation.release()
            raise
        return True

    def collect(self, timeout: float) -> list[tuple[Attempt, Ending]]:
        try:
            exits = [self._exits.get(timeout=min(timeout, self._ticket.pause if self._ticket else timeout))]
        except queue.Empty:
            exits = []
        while not self._exits.empty():
            exits.append(self._exits.get())
        ended = [(attempt, self._settle(attempt, ending)) for attempt, ending in exits]
        self._publish()
        return ended

    def stop(self, signal: int, impatient: Callable[[], bool]) -> None:
        self._leave_queue()
        orphan_killer.stop([running.process.pid for running in self._running.values()], signal, impatient)
        for attempt in list(self._running):
            self._settle(attempt, Ending(None))
        if self._orphan_killer:
            self._orphan_killer.close()
            self._orphan_killer = None

    def _enqueue(self, attempt: Attempt) -> _ledger.Ticket | None:
        self.check(attempt.plan)
        need = self._needs[attempt.plan]
        if need is None:
            return None
        if not any(need.sizes.values()):
            dealt = self._round_robin.deal(attempt, (card.uuid for card in need.sizes))
            need = replace(need, sizes={card: 0 for card in need.sizes if card.uuid == dealt})
        return self._ledger.enqueue(replace(need, command=attempt.job.command))

    def _leave_queue(self) -> None:
        if self._ticket:
            self._ticket.cancel()
            self._ticket = None

    def _start(self, attempt: Attempt, reservation: Reservation | None) -> None:
        settings = attempt.plan.settings
        environment = _launch.job_environment(settings, reservation, self._environ)
        environment[REFUSAL_FILE] = str(_refusals(attempt))
        ram = settings.host_memory_limit
        shell = (*host_limited.prefix(ram), *_SHELL) if ram else _SHELL
        argv = [*map(os.fsencode, shell), _encoded(attempt.job.command)]
        try:
            self._orphan_killer = self._orphan_killer or orphan_killer.OrphanKiller(self._environ, self._hold)
            _refusals(attempt).unlink(missing_ok=True)
            with attempt.log.open("ab", buffering=0) as log:
                process = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    env=environment,
                    pass_fds=reservation.descriptors if reservation else (),
                    start_new_session=True,
                )
        except OSError as error:
            raise GpuShareError(f"cannot start the job on line {attempt.job.line}: {error}") from None
        self._orphan_killer.watch(process.pid)
        running = self._running[attempt] = _Running(process, reservation, time.monotonic())
        threading.Thread(target=self._await, args=(attempt, running), daemon=True).start()
        if reservation:
            reservation.started(process.pid)

    def _await(self, attempt: Attempt, running: _Running) -> None:
        status = running.process.wait()
        if status == -SIGKILL and attempt.plan.settings.host_memory_limit:
            status = 128 + SIGKILL  # as the watcher's message says
        self._exits.put((attempt, Ending(status, time.monotonic() - running.since)))

    def _settle(self, attempt: Attempt, ending: Ending) -> Ending:
        self._round_robin.take_back(attempt)
        running = self._running.pop(attempt, None)
        if running is None:
            return ending
        if self._orphan_killer:
            self._orphan_killer.forget(running.process.pid)
        if running.reservation:
            running.reservation.release()
            ending = replace(ending, gpu=running.reservation.cards[0].uuid)
        try:
            _refusals(attempt).unlink()
        except OSError:
            return ending
        return replace(ending, refused=True)

    def _publish(self) -> None:
        now = time.monotonic()
        if now - self._published >= _PUBLISH_SECONDS:
            for running in self._running.values():
                if running.reservation and now - running.since >= _PUBLISH_SECONDS:
                    running.reservation.publish()
            self._published = time.monotonic()


def _encoded(command: str) -> bytes:
    """As the locale spells file names, or in UTF-8 where it cannot, as under cron's ASCII."""
    try:
        return os.fsencode(command)
    except UnicodeEncodeError:
        return command.encode()


def _refusals(attempt: Attempt) -> Path:
    """The guard and the adapters make this file when the job's cap refuses memory."""
    return attempt.log.with_suffix(".refused")
