"""An admitted job, and the two ways of starting it."""

import contextlib
import functools
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from gpu_share import _caps, _env, _page, _settings
from gpu_share._history import tidying
from gpu_share._history.record import storable
from gpu_share._history.spool import OpenRecord
from gpu_share._host_memory import limit
from gpu_share._host_memory.limit import HostLimit
from gpu_share._job import descendants, first_process, recording, running, supervising
from gpu_share._job.running import RunningJob
from gpu_share._job.signals import Signals
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._membership import Membership
from gpu_share._os import marks, proc, tree
from gpu_share._page import Page
from gpu_share._supervisor.description import JobDescription
from gpu_share._supervisor.link import SupervisorLink
from gpu_share_adapters.guard import GuardStatus, Unavailable, _library


class Job:
    """Either `enter` it, or `spawn` its first process and then wait for it through `running`. See `admit`.

    `page` is the job's own. It is None if none could be made, and where the process only takes other settings
    inside a job that is already there. `queued` is the seconds that the job has waited.
    """

    def __init__(
        self,
        spec: JobSpec,
        reservation: Reservation | None,
        page: Page | None,
        pages: list[Page],
        guard: GuardStatus,
        variables: Mapping[str, str],
        queued: float = 0,
    ) -> None:
        self.settings, self.reservation, self.guard = spec.settings, reservation, guard
        self.page, self.pages = page, pages
        #: All that the job's processes get on top of the environment that it was admitted from.
        self.variables = {**variables, **_page.variables(pages, {**spec.environ, **variables})}
        self._spec, self._queued = spec, queued
        self._cards = reservation.cards if reservation else spec.cards
        self._record: OpenRecord | None = None
        self._running: RunningJob | None = None

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def environment(self) -> dict[str, str]:
        """The whole environment of the job's first process."""
        return {**self._spec.environ, **self.variables}

    def enter(self) -> None:
        """Make this process the job, for as long as it or a descendant lives. Starts no CUDA."""
        is_job = self.page or self.reservation or self._is_capped_without_a_page()
        os.environ.update(self.variables)
        for page in self.pages:
            page.pin()
        if self.guard.active:
            try:
                _library.attach(self.pages[0].folder, _settings.programs(self.settings))
            except Unavailable as error:  # too late for this process, but not for the programs that it starts
                self.guard = GuardStatus.of(error)
        if is_job or recording.own():
            self._record = recording.enter(self._spec, self._cards, self.page, self._queued)
        if self._record and self.guard.active:
            _library.note_exit_status_in(self._record.exit_file)
        descendants.follow(self.pages)
        if self.reservation:
            self.reservation.adopt()
        if self.page:
            supervising.start_for_this_process(self._spec, self.page, self._describe)
        if (self.page or not self.pages) and supervising.has_new_time_limit(self._spec, self.pages):
            raise supervising.time_limit_not_enforced(self.settings, supervising.why_unsupervised())

    def host_limit(self) -> HostLimit | None:
        """After `enter`: the RAM limit in force. Raises NotEnforcedError if the settings' limit is not."""
        size, found = self.settings.host_memory_limit, supervising.ram_limit_in_force(self.pages)
        if size and not (found and found.size <= size):
            raise limit.not_enforced(size, supervising.why_unsupervised())
        return found.as_reported() if found else None

    def _is_capped_without_a_page(self) -> bool:
        """Where no page can be made, the first process that reads the settings is the job."""
        has_limit = _caps.limits(self.settings) or self.settings.host_memory_limit
        return bool(has_limit) and not self.pages and _env.INHERITED not in self._spec.environ

    def _describe(self) -> JobDescription:
        assert self.page
        record = self._record.path if self._record else ""
        return supervising.describe(self._spec, self.page, self.reservation, record, self.guard.active)

    def spawn(
        self,
        argv: Sequence[str],
        *,
        foreground: bool = False,
        stdout: IO[Any] | None = None,
        folder: str | None = None,
        batch: tuple[SupervisorLink, Path] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> "subprocess.Popen[bytes]":
        """Start the first process. Raises OSError, and NotEnforcedError for a RAM limit that cannot be held.

        In the `foreground` it has our terminal, descriptors and signals, and we adopt its orphans. Otherwise it has
        no stdin, and inherits the descriptors in `pass_fds`.
        A job of a `batch` is given the batch's supervisor and a log file, and leads a session of its own.
        """
        environ, held = self.environment, self.reservation.descriptors if self.reservation else ()
        options: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stderr": stdout,
            "pass_fds": (*held, *pass_fds),
        }
        self._record, signals = recording.begin(self._spec, self._cards, self.page, self._queued), None
        with contextlib.ExitStack() as stack:
            try:
                if foreground:
                    tree.adopt_orphans()
                described, supervisor = self._prepare_supervision(batch)
                if foreground:
                    for descriptor in held:
                        os.set_inheritable(descriptor, True)
                    argv, options = [*first_process.prefix(environ), *argv], {"close_fds": False}
                    signals = Signals()
                elif batch:
                    stdout = stack.enter_context(batch[1].open("ab", buffering=0))
                    options.update(stderr=stdout, start_new_session=True)
                if described.ram:  # it is set in the child, so that the launcher's RAM does not count
                    options["preexec_fn"] = functools.partial(supervising.take_on_ram_limit, described)
                child = subprocess.Popen(argv, env=environ, cwd=folder, stdout=stdout, **options)
            except Exception as error:
                if self._record:
                    tidying.end(self._record, verdict="not-started", reason=storable(str(error)))
                raise
        if signals:
            signals.block()
        first = proc.process(child.pid, ended=True)
        signs = described.membership._replace(
            root=first.identity if first else f"{child.pid}-0",
            adopter=described.launcher if foreground else "",
            has_session=bool(batch),
        )
        self._running = RunningJob(
            described._replace(membership=signs),
            self.page,
            self._record,
            supervisor,
            signals,
            child,
            self.reservation,
        )
        if self._record:
            self._record.note(root=signs.root)
        self._running.hand_to_supervisor()
        if self.reservation:
            self.reservation.started(child.pid)
        return child

    def _prepare_supervision(
        self, batch: tuple[SupervisorLink, Path] | None
    ) -> tuple[JobDescription, SupervisorLink | None]:
        """The supervisor is ready before the job starts, so that no moment of the job goes unwatched."""
        ram_size = supervising.new_ram_limit(self.settings, self.pages)
        job = self._describe() if self.page else JobDescription(Membership())
        job = job._replace(
            launcher=proc.identity(os.getpid()) or "", log_file=str(batch[1].absolute()) if batch else ""
        )
        try:
            if not self.page:
                raise OSError(supervising.why_unsupervised())
            if ram_size:
                ram = supervising.prepare_ram_limit(self._spec, self.page)
                job = job._replace(ram=ram, membership=job.membership._replace(mark=marks.new()))
            return job, batch[0] if batch else SupervisorLink()
        except OSError as error:
            if ram_size:
                raise limit.not_enforced(ram_size, error) from error
            if supervising.has_new_time_limit(self._spec, ()):
                raise supervising.time_limit_not_enforced(self.settings, error) from error
            (log.warning if self.page else log.debug)("the job has no supervisor: %s", error)
            return job, None

    @property
    def running(self) -> RunningJob:
        """The job once it has been spawned."""
        assert self._running
        return self._running

    def restore_signals(self) -> None:
        """For a launcher that goes on. One that ends leaves them blocked, lest a late one change its status."""
        if self._running and self._running.signals:
            self._running.signals.restore()

    def close(self) -> None:
        """Let go of the job."""
        if self._running:
            self._running.close()
        else:
            running.release(self.page, self._record, self.reservation)
