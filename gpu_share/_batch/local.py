"""The executor that runs jobs on this machine, each under a reservation in the ledger."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpu_share import _devices, _ledger
from gpu_share._batch import orphan_killer
from gpu_share._batch.executor import Attempt, Ending, RoundRobin
from gpu_share._batch.plans import Ceiling, Plan
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._job import needs
from gpu_share._job.admit import Admission
from gpu_share._job.job import Job
from gpu_share._job.spec import JobSpec
from gpu_share._job.supervise import Supervisor
from gpu_share._ledger import Request, usage
from gpu_share._ledger.folder import BusyError
from gpu_share._settings import Settings

_PATIENCE_SECONDS = 2


class LocalExecutor:
    """See `Executor`. Jobs start in `folder`, by default the current one."""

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
        self._admission: Admission | None = None
        self._running: dict[Attempt, tuple[Job, int]] = {}
        self._exits: queue.SimpleQueue[tuple[Attempt, Ending]] = queue.SimpleQueue()
        self._orphan_killer: orphan_killer.OrphanKiller | None = None
        self._supervisor = Supervisor()

    def hold(self, descriptor: int) -> None:
        """Keep a descriptor open until every job has stopped, even if this process is killed."""
        self._hold = (descriptor,)

    def check(self, plan: Plan) -> None:
        if plan not in self._needs:
            need = needs.of(JobSpec(plan.settings, environ=self._environ, policy=self._policy))
            if need and self._inside and not plan.explicit:  # as with `run`, it just shares the reservation
                need = replace(need, sizes=dict.fromkeys(need.sizes, 0), process_caps={})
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
            admission = self._admission = self._admission or Admission(self._spec(attempt))
            job = admission.poll(_PATIENCE_SECONDS)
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
        if job is None:
            self.obstacle = admission.ticket.reason if admission.ticket else ""
            return False
        self._admission, self.obstacle = None, ""
        try:
            self._start(attempt, job)
        except BaseException:
            job.close()
            raise
        return True

    def collect(self, timeout: float) -> list[tuple[Attempt, Ending]]:
        ticket = self._admission.ticket if self._admission else None
        try:
            exits = [
                self._exits.get(
                    timeout=min(timeout, self._supervisor.pause, ticket.pause if ticket else timeout)
                )
            ]
        except queue.Empty:
            exits = []
        while not self._exits.empty():
            exits.append(self._exits.get())
        ended = [(attempt, self._settle(attempt, ending)) for attempt, ending in exits]
        self._supervisor.look()
        return ended

    def stop(self, signal: int, impatient: Callable[[], bool]) -> None:
        self._leave_queue()
        orphan_killer.stop([pid for _, pid in self._running.values()], signal, impatient)
        for attempt in list(self._running):
            self._settle(attempt, Ending(None))
        if self._orphan_killer:
            self._orphan_killer.close()
            self._orphan_killer = None

    def _spec(self, attempt: Attempt) -> JobSpec:
        self.check(attempt.plan)
        need = self._needs[attempt.plan]
        if need and not any(need.sizes.values()):
            dealt = self._round_robin.deal(attempt, (card.uuid for card in need.sizes))
            need = replace(need, sizes={card: 0 for card in need.sizes if card.uuid == dealt})
        return JobSpec(attempt.plan.settings, attempt.job.command, self._environ, reserve=False, need=need)

    def _leave_queue(self) -> None:
        if self._admission:
            self._admission.cancel()
            self._admission = None

    def _start(self, attempt: Attempt, job: Job) -> None:
        argv = [attempt.job.shell, "-c", os.fsdecode(_encoded(attempt.job.command))]
        try:
            self._orphan_killer = self._orphan_killer or orphan_killer.OrphanKiller(self._hold)
            process = job.spawn(argv, log_file=attempt.log, folder=self._folder)
        except OSError as error:
            raise GpuShareError(f"cannot start the job on line {attempt.job.line}: {error}") from None
        self._orphan_killer.watch(process.pid)
        self._running[attempt] = job, process.pid
        self._supervisor.watches.add(job.watch)
        threading.Thread(target=self._await, args=(attempt, process), daemon=True).start()

    def _await(self, attempt: Attempt, process: "subprocess.Popen[bytes]") -> None:
        self._exits.put((attempt, Ending(process.wait())))

    def _settle(self, attempt: Attempt, ending: Ending) -> Ending:
        self._round_robin.take_back(attempt)
        if attempt not in self._running:
            return ending
        job, pid = self._running.pop(attempt)
        if self._orphan_killer:
            self._orphan_killer.forget(pid)
        self._supervisor.watches.remove(job.watch)
        with job:
            if ending.status is None:
                return ending
            outcome = job.outcome(ending.status)
        return Ending(
            outcome.status,
            outcome.seconds,
            refused=outcome.refused and not outcome.stopped,
            gpu=job.reservation.cards[0].uuid if job.reservation else None,
            problem=outcome.escapes[0] if outcome.stopped else None,
            escapes=outcome.escapes,
        )


def _encoded(command: str) -> bytes:
    """As the locale spells file names, or in UTF-8 where it cannot, as under cron's ASCII."""
    try:
        return os.fsencode(command)
    except UnicodeEncodeError:
        return command.encode()
