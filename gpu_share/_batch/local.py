"""The executor that runs jobs on this machine, each under a reservation in the ledger."""

import os
import queue
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from gpu_share import _devices, _ledger
from gpu_share._batch import gate, remains
from gpu_share._batch.executor import Attempt, AttemptEnding, RoundRobin
from gpu_share._batch.plans import Ceiling, JobPlan
from gpu_share._batch.reporting import StepReport
from gpu_share._devices import visibility
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._job import launching, learned, needs, room
from gpu_share._job.admit import Admission
from gpu_share._job.job import Job
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Request
from gpu_share._ledger.folder import BusyError
from gpu_share._log import log
from gpu_share._os import mps, stopping
from gpu_share._os.tree import Tree
from gpu_share._settings import Settings
from gpu_share._supervisor.link import CHECK_SECONDS, SupervisorLink

_PATIENCE_SECONDS = 2
_LINGERING_SECONDS = 2 * stopping.GRACE_SECONDS


class LocalExecutor:
    """See `Executor`. Jobs start in `folder`, by default the current one.

    The history names each job's log, unless that is only a temporary file.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        policy: str = "spread",
        environ: Mapping[str, str] = os.environ,
        folder: str | None = None,
        logs_are_temporary: bool = False,
    ) -> None:
        self.obstacle = ""
        self._environ, self._policy, self._folder = dict(environ), policy, folder
        self._inside = _ledger.rejoin(environ)
        self._settings, self._logs_are_temporary = settings, logs_are_temporary
        self._needs = weakref.WeakKeyDictionary[JobPlan, Request | None]()
        self._round_robin = RoundRobin()
        self._admission: Admission | None = None
        self._waiting: Attempt | None = None
        self._waits_since = 0.0
        self._running: dict[Attempt, Job] = {}
        self._ids: dict[Attempt, str] = {}
        #: Jobs that are being stopped and whose first process has ended, each with the end of its grace.
        self._lingering: dict[Attempt, tuple[AttemptEnding, Tree, float]] = {}
        # Not a SimpleQueue, whose `get` waits for ever if a signal's handler runs past its timeout.
        self._exits: queue.Queue[tuple[Attempt, AttemptEnding, int]] = queue.Queue()
        # One supervisor serves all the jobs. It also stops them if this process is killed.
        self._supervisor: SupervisorLink | None = None

    def check(self, plan: JobPlan) -> None:
        if plan not in self._needs:
            need = needs.of(JobSpec(plan.settings, environ=self._environ, policy=self._policy))
            if need and self._inside and not plan.explicit:  # as with `run`, it just shares the reservation
                need = replace(need, sizes=dict.fromkeys(need.sizes, 0), process_caps={}, limits={})
            self._needs[plan] = need

    def width(self, *, capped: bool) -> int:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return max(len(_devices.allowed(self._environ)), cores if capped else 1)

    def ceiling(self) -> Ceiling:
        """A card less what processes outside the ledger hold, or a rerun would wait for them to end."""
        most = room.most(JobSpec(self._settings, environ=self._environ))
        return Ceiling(most.size, most.total) if most else Ceiling(0, 0)

    def learn(self, settings: Settings, command: str, *, is_rerun_if_refused: bool) -> Settings:
        """Give `auto` its figures. The room of our own jobs will come free, so a first run may ask for that too."""
        spec = JobSpec(settings, command, self._environ)
        own = {job.reservation.name for job in self._running.values() if job.reservation}
        return learned.resolved(spec, room.most(spec, own), is_rerun_if_refused=is_rerun_if_refused)

    def take_over(self, logs: Path) -> None:
        remains.stop(logs)

    def offer(self, attempt: Attempt) -> bool:
        if attempt is not self._waiting:
            self._leave_queue()
            self._waiting, self._waits_since = attempt, time.monotonic()
        try:
            admission = self._admission = self._admission or Admission(self._spec(attempt))
            job = admission.poll(_PATIENCE_SECONDS)
        except BusyError as error:  # to wait in there would make us deaf to Ctrl-C
            self.obstacle = str(error)
            return False
        except (SettingsError, _ledger.CancelledError) as error:  # or too large for the reservation around us
            return self._give_up(attempt, str(error))
        except GpuShareError:
            self._leave_queue()
            raise
        if job is None:
            self.obstacle = admission.ticket.reason if admission.ticket else ""
            timeout = attempt.plan.settings.reserve_timeout
            if timeout is not None and self._has_waited_for_others(timeout):
                return self._give_up(attempt, f"no room after {timeout:g} s: {self.obstacle}")
            return False
        self._admission, self.obstacle = None, ""
        try:
            self._start(attempt, job)
        except BaseException:
            job.close()
            raise
        self._ids[attempt] = admission.job_id
        return True

    def withdraw(self) -> None:
        self._leave_queue()
        self._waiting, self.obstacle = None, ""

    def collect(self, timeout: float) -> list[tuple[Attempt, AttemptEnding]]:
        ticket = self._admission.ticket if self._admission else None
        try:
            exits = [
                self._exits.get(timeout=min(timeout, CHECK_SECONDS, ticket.pause if ticket else timeout))
            ]
        except queue.Empty:
            exits = []
        while not self._exits.empty():
            exits.append(self._exits.get())
        ended = []
        for attempt, first_ending, peak in exits:
            job, ending = self._running.get(attempt), self._settle(attempt, first_ending, peak)
            if job and (ending.problem or ending.cancelled):
                tree = job.running.description.membership.tree()
                self._lingering[attempt] = ending, tree, time.monotonic() + _LINGERING_SECONDS
            else:
                ended.append((attempt, ending))
        if self._supervisor:
            self._supervisor.keep()
        return ended + self._no_longer_lingering()

    def _no_longer_lingering(self) -> list[tuple[Attempt, AttemptEnding]]:
        """A program may still be saving its work after its shell has gone, and a rerun must not start beside it."""
        ended = []
        for attempt, (ending, tree, deadline) in list(self._lingering.items()):
            tree.refresh()
            if tree.is_empty() or time.monotonic() > deadline:
                ended.append((attempt, ending))
                del self._lingering[attempt]
        return ended

    def job_ids(self) -> dict[str, Attempt]:
        waiter = {self._admission.job_id: self._waiting} if self._admission and self._waiting else {}
        return {job_id: attempt for attempt, job_id in self._ids.items()} | waiter

    def stop(self, signal: int, impatient: Callable[[], bool], grace: float = stopping.GRACE_SECONDS) -> None:
        self._leave_queue()
        trees = [job.running.description.membership.tree() for job in self._running.values()]
        stopping.stop_all(trees, signal, impatient, grace)
        while self._lingering and not impatient():  # they have had their signal
            time.sleep(stopping.STEP_SECONDS)
            self._no_longer_lingering()
        for attempt in list(self._running):
            self._settle(attempt, AttemptEnding(None))
        if self._supervisor:
            self._supervisor.close()
            self._supervisor = None

    def _spec(self, attempt: Attempt) -> JobSpec:
        log_file = "" if self._logs_are_temporary else str(attempt.log.absolute())
        common = JobSpec(attempt.plan.settings, attempt.job.command, reserve=False, log_file=log_file)
        if not attempt.job.uses_gpu:
            environ = self._environ | visibility.nothing(_devices.everything())
            plan = attempt.plan.without_mps() if attempt.plan.settings.mps else attempt.plan
            return replace(common, settings=plan.settings, environ=environ, uses_gpu=False)
        self.check(attempt.plan)
        need = self._needs[attempt.plan]
        if need and not any(need.sizes.values()):
            dealt = self._round_robin.deal(attempt, (card.uuid for card in need.sizes))
            need = replace(need, sizes={card: 0 for card in need.sizes if card.uuid == dealt})
        # Any program joins a daemon that is provided. In exclusive mode there is no other way onto the card.
        is_kept_away = attempt.plan.avoids_mps and need and not any(card.exclusive for card in need.sizes)
        environ = self._environ | ({mps.PIPE_FOLDER: os.devnull} if is_kept_away else {})
        return replace(common, environ=environ, need=need)

    def _has_waited_for_others(self, seconds: float) -> bool:
        """A wait behind the batch's own jobs is its ordinary course, so the clock runs only while none runs."""
        if self._running:
            self._waits_since = time.monotonic()
        return not self._running and time.monotonic() - self._waits_since >= seconds

    def _give_up(self, attempt: Attempt, problem: str) -> bool:
        if self._admission:
            self._admission.give_up(problem)
        self._leave_queue()
        self.obstacle = ""
        attempt.note(problem)
        self._exits.put((attempt, AttemptEnding(None, problem=problem), 0))
        return True

    def _leave_queue(self) -> None:
        if self._admission:
            self._admission.cancel()
            self._admission = None

    def _start(self, attempt: Attempt, job: Job) -> None:
        for source in learned.sources(job.settings) if attempt.job.uses_gpu else ():
            attempt.note(source)
            if learned.FIRST_RUN in source:
                log.info("%s: %s", attempt.job.program or "python", source)
        try:
            self._supervisor = self._supervisor or SupervisorLink()
            with gate.closed(StepReport(attempt.log).command(attempt.job)) as (argv, descriptor):
                batch = self._supervisor, attempt.log
                process = job.spawn(argv, folder=self._folder, batch=batch, pass_fds=[descriptor])
        except OSError as error:
            raise GpuShareError(f"cannot start the job on line {attempt.job.line}: {error}") from None
        self._running[attempt] = job
        threading.Thread(target=self._await, args=(attempt, process), daemon=True).start()

    def _await(self, attempt: Attempt, process: "subprocess.Popen[bytes]") -> None:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        self._exits.put(
            (attempt, AttemptEnding(process.returncode), launching.peak_of_children(usage.ru_maxrss))
        )

    def _settle(self, attempt: Attempt, ending: AttemptEnding, host_peak: int = 0) -> AttemptEnding:
        self._round_robin.take_back(attempt)
        if attempt not in self._running:
            return ending
        job = self._running.pop(attempt)
        self._ids.pop(attempt, None)
        with job:
            failure = StepReport(attempt.log).collect()
            if ending.status is None:
                return ending
            hidden = failure if ending.status == 0 else None
            outcome = job.running.outcome(hidden.status if hidden else ending.status, host_peak)
        if outcome.cancelled and outcome.status == 0:  # it has saved its work, but has not finished it
            return AttemptEnding(None, outcome.seconds, problem="ended by gpu-share cancel", cancelled=True)
        if hidden:
            attempt.note(
                f"{hidden.program} ended with status {hidden.status}, so the job has failed; "
                "if that does no harm, write || true after that command"
            )
        return AttemptEnding(
            outcome.status,
            outcome.seconds,
            refused=outcome.refused and not (outcome.stopped or outcome.cancelled),
            gpu=job.reservation.cards[0].uuid if job.reservation else None,
            problem=outcome.stopped or None,
            cancelled=outcome.cancelled,
            escapes=tuple(outcome.escapes),
            refused_by=outcome.refused_by,
            has_mps_fault=bool(outcome.mps_fault),
            full_card=outcome.full_card,
            failed_step=hidden.program if hidden else None,
        )
