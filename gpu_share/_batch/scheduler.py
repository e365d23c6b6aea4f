"""Hands the jobs to an executor in their order, and keeps the score."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gpu_share._batch import retries
from gpu_share._batch.executor import Attempt, AttemptEnding, Executor
from gpu_share._batch.joblist import ListedJob
from gpu_share._batch.journal import Journal
from gpu_share._batch.plans import Planner
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._os import stopping

Outcome = Literal["succeeded", "failed", "interrupted", "skipped", "not_started"]

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Success, and an end that somebody asked for, as the job or its shell reports it.
_FINAL = (0, -signal.SIGTERM, 128 + signal.SIGTERM)
_TICK_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class JobResult:
    """What became of a job. The details are those of its last attempt."""

    job: ListedJob
    outcome: Outcome
    ending: AttemptEnding | None = None
    attempts: int = 0
    memory: str | None = None
    log: Path | None = None
    #: Why --retry-oom has given it up.
    given_up: str | None = None


@dataclass(frozen=True)
class OnFailure:
    """What a batch does when a job fails."""

    retry_oom: bool = False
    retries: int = 0
    fail_fast: bool = False


def check(jobs: Sequence[ListedJob], source: str, planner: Planner, executor: Executor) -> bool:
    """Refuse the list if any job could never run, before the first starts. Says whether all GPU jobs have a cap."""
    plans = set()
    for job in jobs:
        try:
            if (plan := planner.written(job)) not in plans and job.uses_gpu:
                executor.check(planner.plan(job))
                plans.add(plan)
        except SettingsError as error:
            raise type(error)(f"{source}, line {job.line}: {error}") from None
    return all(plan.capped for plan in plans)


def time_left(spent: float, done: int, ages: Sequence[float], waiting: int, width: int) -> float:
    """If as many jobs run at once as now. The `done` jobs took `spent` seconds, and the running ones have `ages`. Pure.

    Short jobs end first, so their mean is too low. A job that is past it counts too, and is taken to need
    as long again as it is overdue.
    """
    mean = spent / done
    overdue = [2 * age - mean for age in ages if age > mean]
    usual = (spent + sum(overdue)) / (done + len(overdue))
    rests = [age - mean if age > mean else usual - age for age in ages]
    at_once = max(1, min(len(ages), width))
    return max(
        [*rests, usual if waiting else 0.0, (sum(rests) + usual * waiting) / at_once if waiting else 0.0]
    )


class Scheduler:
    """One run of a list. A job waits for those before it to start, so small ones never starve a large one."""

    def __init__(
        self,
        jobs: Sequence[ListedJob],
        planner: Planner,
        executor: Executor,
        journal: Journal,
        on_failure: OnFailure,
        width: int,
    ) -> None:
        self._planner, self.executor, self._journal, self._on_failure = planner, executor, journal, on_failure
        self.results = {
            job.key: JobResult(job, "skipped" if job.key in journal.succeeded else "not_started")
            for job in jobs
        }
        #: How many jobs may run at once, and the priority of those whose line gives none. Both may be changed.
        self.width, self._priority, self._has_new_priority = width, planner.settings.priority, False
        to_run = (job for job in jobs if job.key not in journal.succeeded)
        self._fresh = deque(sorted(to_run, key=lambda job: -self._first_priority(job)))
        self._ready: deque[Attempt] = deque()
        #: The attempts that run, each with the time of its start.
        self.running: dict[Attempt, float] = {}
        self._seconds_of_attempts, self._grace = 0.0, float(stopping.GRACE_SECONDS)
        self.total, self.done, self.failed = len(self._fresh), 0, 0
        #: The signals that asked us to stop.
        self.signals: list[int] = []
        #: What kept further jobs from starting.
        self.error: GpuShareError | None = None
        self.seconds = 0.0

    def run(self, show: Callable[[Sequence[JobResult]], None], exchange: Callable[[], None]) -> None:
        """Run to the end, or to a signal. `show` is called often, with the attempts that have just ended.

        `exchange` is called when all jobs that can start have done so. It may change the batch, or cancel it.
        """
        start = time.monotonic()
        with _noting_signals(self.signals):
            try:
                while not self.signals and (self.running or self._has_more()):
                    self._fill()
                    exchange()
                    show(self._collect(_TICK_SECONDS))
                exchange()
            finally:
                self._stop()
                self.seconds = time.monotonic() - start

    @property
    def complete(self) -> bool:
        """Whether every job of the list has succeeded, now or earlier."""
        return all(result.outcome in ("succeeded", "skipped") for result in self.results.values())

    @property
    def priority(self) -> int:
        """That of the jobs whose line gives none."""
        return self._priority

    @priority.setter
    def priority(self, priority: int) -> None:
        self._priority, self._has_new_priority = priority, True

    def cancel(self, grace: float) -> None:
        """End as by SIGTERM."""
        if not self.signals:
            self._grace = grace
            self.signals.append(signal.SIGTERM)

    @property
    def activity(self) -> str:
        if self.signals:
            return "stopping"
        return "finishing" if self.error or self.has_failed_fast else "running" if self.width else "paused"

    @property
    def waiting(self) -> int:
        """How many jobs have yet to start, or to start again."""
        return len(self._ready) + len(self._fresh)

    def seconds_left(self) -> float | None:
        """None until a job has ended, and while the rest cannot start."""
        is_held = self._has_more() and not (self.width and self.running)
        if not self.done or is_held or self.signals:
            return None
        ages = [time.monotonic() - start for start in self.running.values()]
        waiting = self.waiting if self._has_more() else 0
        return time_left(self._seconds_of_attempts, self.done, ages, waiting, self.width)

    def _first_priority(self, job: ListedJob) -> int:
        """Only an option reorders the list: lines whose programs have priorities by override may rely on its order."""
        return int(dict(job.options).get("priority", self._priority))

    def _reprioritised(self, attempt: Attempt) -> Attempt:
        is_due = self._has_new_priority and attempt.plan.settings.priority != self._priority
        if not is_due or attempt.job.sets("priority"):
            return attempt
        return replace(attempt, plan=attempt.plan.with_flag("priority", str(self._priority), "gpu-share set"))

    def _has_more(self) -> bool:
        return bool(self._ready or self._fresh) and not (self.error or self.has_failed_fast)

    @property
    def has_failed_fast(self) -> bool:
        """Whether `--fail-fast` keeps further jobs from starting."""
        return self._on_failure.fail_fast and bool(self.failed)

    def _fill(self) -> None:
        try:
            while len(self.running) < self.width and self._has_more() and not self.signals:
                if not self._ready:
                    self._ready.append(self._first_attempt(self._fresh.popleft()))
                self._ready[0] = self._reprioritised(self._replanned(self._ready[0]))
                if not self.executor.offer(self._ready[0]):
                    return
                self.running[self._ready.popleft()] = time.monotonic()
        except GpuShareError as error:  # the jobs that run may finish
            self.error = error
        self.executor.withdraw()  # or a job that is not to start would keep others waiting behind it

    def _first_attempt(self, job: ListedJob) -> Attempt:
        attempt = Attempt(job, self._planner.plan(job), self._journal.log_of(job))
        self._journal.starting(job)
        return attempt

    def _replanned(self, attempt: Attempt) -> Attempt:
        """A job that waits for a whole card need not, once another run of its program has ended."""
        plan = self._planner.plan(attempt.job) if attempt.number == 1 else attempt.plan
        return (
            attempt
            if plan is attempt.plan or plan.figures == attempt.plan.figures
            else replace(attempt, plan=plan)
        )

    def _collect(self, timeout: float) -> list[JobResult]:
        is_busy = not self.signals and (self.running or self._has_more())
        ended = self.executor.collect(timeout) if is_busy else []
        if self.signals:  # Slurm and systemd signal the jobs too, so these may have been cut short
            return []
        results = []
        for attempt, ending in ended:
            del self.running[attempt]
            self._seconds_of_attempts += ending.seconds
            self._planner.note_ending()
            may_retry = (
                self._on_failure.retry_oom and ending.status not in _FINAL and not ending.has_mps_fault
            )
            given_up = retries.in_vain(attempt, ending) if may_retry else None
            results.append(
                self._score(attempt, "succeeded" if ending.status == 0 else "failed", ending, given_up)
            )
            if given_up:
                attempt.note(f"the job failed; {given_up}")
            try:
                self._conclude(attempt, ending, retry=may_retry and ending.refused and not given_up)
            except GpuShareError as error:
                self.error = error
        return results

    def _conclude(self, attempt: Attempt, ending: AttemptEnding, *, retry: bool) -> None:
        if ending.has_mps_fault and ending.status not in _FINAL:
            # The server need not say whose fault it was. With time slices, only that job fails again.
            attempt.note("running the job again with time slices, where no other job's fault can reach it")
            self._ready.append(replace(attempt, plan=attempt.plan.without_mps(), number=attempt.number + 1))
            return
        if retry:
            plan = self._planner.enlarged(attempt.job, attempt.plan, self.executor.ceiling())
            if plan:
                rerun = replace(
                    attempt,
                    plan=plan,
                    number=attempt.number + 1,
                    refused_at=ending.refused_by.cap if ending.refused_by else None,
                    earlier_error=retries.unrelated_error(attempt),
                )
                attempt.note(
                    f"the job hit its cap of {attempt.plan.memory}; running it again with {plan.memory}"
                )
                self._ready.append(rerun)
                return
        if (
            attempt.retries < self._on_failure.retries
            and ending.status not in (None, *_FINAL)
            and not ending.cancelled
        ):
            attempt.note(f"the job failed; this is retry {attempt.retries + 1} of {self._on_failure.retries}")
            self._ready.append(replace(attempt, number=attempt.number + 1, retries=attempt.retries + 1))
            return
        self.done += 1
        self.failed += ending.status != 0
        self._journal.record(attempt.job, ending.status, ending.seconds)

    def rerun_of(self, job: ListedJob) -> Attempt | None:
        """The next attempt of a job that has failed, if there is to be one."""
        return next((attempt for attempt in self._ready if attempt.job is job and self._has_more()), None)

    def _stop(self) -> None:
        """A job that we stop has not done its work, even if it then exits with 0."""
        first = self.signals[0] if self.signals else signal.SIGTERM
        self.executor.stop(first, lambda: len(self.signals) > 1, self._grace)
        for attempt in self.running:
            attempt.note("the batch was stopped, and this job with it")
            self._score(attempt, "interrupted", None)
        self.running.clear()

    def _score(
        self, attempt: Attempt, outcome: Outcome, ending: AttemptEnding | None, given_up: str | None = None
    ) -> JobResult:
        result = JobResult(
            attempt.job, outcome, ending, attempt.number, attempt.plan.memory, attempt.log, given_up
        )
        self.results[attempt.job.key] = result
        return result


@contextlib.contextmanager
def _noting_signals(received: list[int]) -> Iterator[None]:
    """Signals are acted on between steps, so none falls between starting a job and counting it."""
    heeded = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in heeded}
    # Were it ignored, the kernel would discard every job's status, and `subprocess` would report 0.
    before[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
