"""One job under supervision: when to look at it, what to do about what is seen, and when it is over."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from gpu_share._devices.sampling import Sample
from gpu_share._history import cancelling
from gpu_share._membership import Origin
from gpu_share._os import proc, stopping
from gpu_share._os.stopping import Stopping
from gpu_share._os.tree import Tree
from gpu_share._page import Page, folder
from gpu_share._supervisor import description, lock
from gpu_share._supervisor.outcome import FirstProcessEnding, Outcome
from gpu_share._supervisor.processes import JobProcesses
from gpu_share._supervisor.recorder import KILLED, TIMED_OUT, JobRecorder
from gpu_share._supervisor.witness import Escape, Uses, Witness

if TYPE_CHECKING:
    from gpu_share._host_memory.ram_watcher.watch import RamWatch
    from gpu_share._mps.watch import MpsWatch
    from gpu_share._supervisor.reservation import ReservationKeeper

# Seconds between looks. A short job must be seen at all, and an excess several times within a second.
_BRISK, _BRISK_FOR, _SETTLED = 0.05, 2.0, 0.3
# While every member rests, a look asks NVML only if the job may have a new process or thread, as when CUDA starts.
# It goes further only if the job's memory or its page has changed, and otherwise every ten seconds.
_IDLE, _IDLE_LOOK_SECONDS = 0.65, 10.0
_TOUCH_SECONDS = 60.0
_NEVER = float("inf")


class SupervisedJob:
    """`held` is the job's lock. `is_first` is False where we replace a supervisor that has failed.

    Raises OSError or ValueError if the job's folder cannot be read.
    """

    def __init__(self, path: str, held: int, *, is_first: bool, root_notice: Sequence[int] = ()) -> None:
        self._lock: int | None = held
        if not (job := description.read(path)):
            raise ValueError(f"{path} describes no job")
        self._job, self._page = job, Page(path)
        self._page.keep()
        self._processes = JobProcesses(job, root_notice)
        self._recorder = JobRecorder(self._page, job.record)
        self._witness = Witness(self._page, job) if job.is_witnessed else None
        self._reservation = self._keep_reservation(is_first=is_first)
        self._ram = self._watch_ram()
        self._mps = self._watch_mps()
        self._stopping: Stopping | None = None
        self._awaits_launcher, self._has_concluded = (
            bool(job.launcher) and not job.has_finished,
            job.has_finished,
        )
        self._since = self._looked = self._examined = self._touched = time.monotonic()
        self._deadline = job.time_limit.deadline if job.time_limit else _NEVER
        self._uses: Uses = {}
        self._page_changed = 0
        self._said: set[str] = set()

    def _keep_reservation(self, *, is_first: bool) -> "ReservationKeeper | None":
        if not self._page.limits.room:
            return None
        from gpu_share._supervisor.reservation import ReservationKeeper

        # A program that has reserved for itself holds its own record, so that its room is free the moment it ends.
        return ReservationKeeper(self._page, self._job, holds=bool(self._job.launcher) or not is_first)

    def _watch_ram(self) -> "RamWatch | None":
        if not self._job.ram:
            return None
        from gpu_share._host_memory.ram_watcher.watch import RamWatch

        return RamWatch(self._job.ram, self._job.membership.family())

    def _watch_mps(self) -> "MpsWatch | None":
        if not self._job.uses_mps:
            return None
        from gpu_share._mps.watch import MpsWatch

        return MpsWatch(self._page.folder, self._processes.say)

    def has(self, origin: Origin) -> bool:
        """Whether a process is this job's."""
        return self._processes.has(origin)

    @property
    def is_over(self) -> bool:
        """Whether no process is left, and no launcher is still to say how the first one ended."""
        return not self._awaits_launcher and self._processes.have_ended

    @property
    def next_look(self) -> float:
        """When to look at the cards. All jobs' times are on one grid, so that they share a sample."""
        if self._processes.have_ended:
            return _NEVER
        is_brisk = self._looked - self._since < _BRISK_FOR or (self._witness and self._witness.is_timing)
        step = _IDLE if self._is_idle else _BRISK if is_brisk else _SETTLED
        return (self._looked // step + 1) * step

    @property
    def due(self) -> float:
        """When the loop must next call `look` or `tend`, unless one of `news` is readable before."""
        if self._processes.have_ended:  # only its launcher is waited for
            return time.monotonic() + _IDLE
        parts = [self._deadline, *(part.due for part in (self._reservation, self._ram) if part)]
        return min(
            [self.next_look, *parts, time.monotonic() + stopping.STEP_SECONDS if self._stopping else _NEVER]
        )

    @property
    def news(self) -> list[int]:
        """The descriptors that become readable when something has happened to the job."""
        is_live = self._reservation and not self._processes.have_ended
        return [
            *self._processes.exit_notices,
            *(self._reservation.news if self._reservation and is_live else ()),
        ]

    def tend(self, ready: Collection[int], *, is_linked: bool) -> None:
        """Do all that needs no sample of the cards. `ready` are the descriptors that have become readable."""
        if self._awaits_launcher and not is_linked and not proc.is_running(self._job.launcher):
            self._awaits_launcher = False
            if self._job.log_file and not self._processes.have_ended:
                self._stop("its batch was killed", verdict="interrupted")
        self._processes.follow(ready)
        if self._awaits_launcher and self._processes.have_ended and not self._job.log_file:
            self._processes.wake_launcher()
        self._check_ram(is_due=self._processes.have_ended and not self._has_concluded)
        self._check_time()
        if not (self._awaits_launcher or self._has_concluded or self._processes.root_is_running):
            self._conclude(FirstProcessEnding(self._processes.root_status()))
        if self._stopping and self._stopping.advance():
            self._stopping = None
        elif self._stopping and self._stopping.killed:
            stopping.end_init(self._stopping.tree)
        if self._reservation and not self._processes.have_ended:
            self._reservation.tend(ready)
        if not is_linked:
            self._processes.release_stderr_if_unused()

    def finish(self, ending: FirstProcessEnding) -> Outcome:
        """The launcher has seen the first process end."""
        self._awaits_launcher = False
        self._processes.look_for_survivors()
        self._check_ram(is_due=True)
        if not self._processes.have_ended and (job := description.read(self._page.folder)):
            with contextlib.suppress(OSError):
                job._replace(has_finished=True).write(self._page.folder)
        return self._conclude(ending)

    def close(self) -> None:
        """Complete the record, and remove the reservation and the folder unless the launcher still holds them."""
        self._examine({})
        self._recorder.close()
        if self._reservation:
            self._reservation.close()
        if self._ram:
            self._ram.close()
        self._processes.close()
        self._page.close()
        folder.remove_if_free(self._page.folder)
        if self._lock is not None:
            os.close(self._lock)

    def wants_sample(self, now: float, newest_pid: int) -> bool:
        """False for an idle job in which nothing can have changed. It gets a `glance` instead of a `look`."""
        return not self._is_unchanged(now) or self._processes.may_have_grown(newest_pid)

    def look(self, sample: Sample, uses: Uses, newest_pid: int) -> None:
        """`uses` is the job's own part of `sample`."""
        now = sample.time
        self._processes.newest_pid = newest_pid
        if uses == self._uses and self._is_unchanged(now):
            self.glance(now)
            return
        self._uses, self._looked, self._examined = uses, now, now
        self._processes.refresh()
        self._examine(uses, sample)
        if self._mps:
            self._mps.look([pid for processes in uses.values() for pid in processes])
        self._restore(now)
        if self._reservation:
            self._reservation.publish(sample)
        self._hold_for_survivors()

    def glance(self, now: float) -> None:
        """Keep an idle job's published use fresh, and see that nothing of it has been removed."""
        self._looked, earlier = now, self._page_changed
        try:
            if self._reservation:
                self._reservation.touch()
            self._page_changed = os.stat(self._page.folder).st_mtime_ns
        except OSError:
            earlier = -1
        if earlier != self._page_changed:
            self._restore(now)

    @property
    def _is_idle(self) -> bool:
        return self._recorder.tally.is_idle and not (self._witness and self._witness.has_suspects)

    def _is_unchanged(self, now: float) -> bool:
        """Whether the job is idle, and its page and its record in the ledger say what the last full look found."""
        return (
            self._is_idle
            and now - self._examined < _IDLE_LOOK_SECONDS
            and (not self._reservation or self._reservation.published == self._examined)
            and not self._recorder.tally.has_changed(self._page.descriptor)
        )

    def _examine(self, uses: Uses, sample: Sample | None = None) -> None:
        self._recorder.count(uses, self._processes.pids)
        if self._witness and not self._stopping:
            for escape in self._witness.look(uses, sample):
                self._act_on(escape)
            for message in self._witness.name_uncapped(self._recorder.tally.uncapped_programs):
                self._act_on(Escape(message))

    def _conclude(self, ending: FirstProcessEnding) -> Outcome:
        """The first process has ended, so what was seen only once will not be seen again."""
        self._has_concluded = True
        if self._processes.have_ended:
            self._examine({})
        else:
            self._recorder.count(self._uses, self._processes.pids)
        outcome = self._recorder.conclude(ending, self._mps.fault() if self._mps and ending.status else "")
        self._hold_for_survivors()
        return outcome

    def _hold_for_survivors(self) -> None:
        """A daemon that the job has left may have closed its descriptors, so we hold its records for it."""
        if self._has_concluded and (survivor := self._processes.oldest()):
            self._recorder.keep_running(survivor.identity)
            if self._reservation:
                self._reservation.hold()

    def _act_on(self, escape: Escape) -> None:
        self._recorder.note_escape(escape.message)
        if not escape.stops_the_job:
            self._processes.say(escape.message)
        elif self._page.limits.strict:
            self._processes.say(f"{escape.message}. The job is stopped because of GPU_SHARE_STRICT")
            self._stop(escape.message, verdict="stopped", grace=0)
        else:
            self._processes.say(
                f"{escape.message}. The job is stopped; GPU_SHARE_STRICT=false would let it run on"
            )
            self._stop(escape.message, verdict="stopped")

    def _check_ram(self, *, is_due: bool) -> None:
        if not self._ram or self._ram.fatal_use or not (is_due or time.monotonic() >= self._ram.due):
            return
        if message := self._ram.look():
            self._processes.say(message)
        if self._ram.fatal_use:
            self._recorder.tally.note_host(self._ram.fatal_use)
            self._stop(
                f"killed for passing {self._job.ram and self._job.ram.source}",
                status=KILLED,
                grace=0,
                tree=self._ram.tree,
            )

    def _check_time(self) -> None:
        if not self._job.time_limit or time.monotonic() < self._deadline:
            return
        self._deadline = _NEVER
        if not (self._stopping or self._processes.have_ended or cancelling.is_marked(self._page.folder)):
            reason = f"ran longer than {self._job.time_limit.source}"
            self._processes.say(f"the job {reason}, and is stopped")
            self._stop(reason, verdict="stopped", status=TIMED_OUT)

    def _stop(
        self,
        reason: str,
        *,
        verdict: str = "",
        status: int | None = None,
        grace: float = stopping.GRACE_SECONDS,
        tree: Tree | None = None,
    ) -> None:
        """End the job: by SIGTERM and then SIGKILL, or without `grace` by SIGKILL at once."""
        self._recorder.note_stop(reason, verdict=verdict, status=status)
        tree = tree or self._processes.tree()
        if not grace:
            stopping.end_init(tree)
        self._stopping = Stopping(tree, grace, signal.SIGTERM if grace else signal.SIGKILL)

    def _restore(self, now: float) -> None:
        """Put back what a cleaner of temporary folders has removed."""
        steps: dict[str, Callable[[], bool]] = {"the job's control page": self._restore_page}
        if self._reservation:
            steps["the job's record in the ledger"] = self._reservation.restore
        for what, restore in steps.items():
            try:
                if restore() and self._is_news(message := f"{what} had gone, and is back"):
                    self._processes.say(message)
            except OSError as error:
                if self._is_news(message := f"{what} has gone and cannot be brought back: {error}"):
                    self._act_on(Escape(message, stops_the_job=bool(self._page.limits.strict)))
        if now - self._touched >= _TOUCH_SECONDS:
            self._touched = now
            self._page.touch()

    def _restore_page(self) -> bool:
        was_restored = self._page.restore()
        if self._lock is None or not os.fstat(self._lock).st_nlink:
            # We replace any supervisor that was started while the lock's file was missing.
            removed, self._lock = self._lock, lock.take(self._page.folder, replaces=True)
            if removed is not None:
                os.close(removed)
        return was_restored

    def _is_news(self, message: str) -> bool:
        is_new = message not in self._said
        self._said.add(message)
        return is_new
