"""The one way to a job: work out its need, wait for room, and give it a control page."""

import os
import time
from dataclasses import replace

from gpu_share import _caps, _devices, _env, _ledger, _settings
from gpu_share._errors import GpuShareError
from gpu_share._job import bursting, control, environment, needs, pinning, recording
from gpu_share._job.guard_status import require_guard
from gpu_share._job.job import Job
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._page import folder
from gpu_share._sizes import mib


def admit(spec: JobSpec) -> Job:
    """The job, once there is room for it. Raises SettingsError, NoRoomError, and NotEnforcedError under STRICT."""
    try:
        admission = Admission(spec, pid=os.getpid())
    except GpuShareError as error:
        if not spec.here:  # there the program is running, and may go on
            recording.not_started(spec, 0, str(error))
        raise
    with admission:
        return admission.wait()


class Admission:
    """`admit` for a caller that has other work meanwhile. `pid` is an ancestor of this job and of no other."""

    def __init__(self, spec: JobSpec, *, pid: int | None = None) -> None:
        self._seeks_place = spec.need is not None or needs.seeks_place(spec)
        self._spec = spec = _with_figures(
            spec, sees_cards=self._seeks_place or spec.waits_at_start or not spec.here
        )
        self._since = time.monotonic()
        bursting.require_cap(spec)
        need = spec.need or (needs.of(spec) if self._seeks_place else None)
        if spec.uses_gpu and not (self._seeks_place or spec.here or spec.reports_itself):
            needs.check_unplaced(spec)
        ledger = _ledger.Ledger(spec.settings.state_dir, spec.environ)
        self._own = control.own_job(spec, reserves=bool(need))
        self._id = self._own.job_id if self._own else folder.new_job_id()
        #: Tells why the job waits, and how often to poll. None for a job that reserves nothing.
        self.ticket = ledger.enqueue(needs.named(need, spec, self._id), pid=pid) if need else None

    def __enter__(self) -> "Admission":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def job_id(self) -> str:
        return self._id

    def cancel(self) -> None:
        """Leave the queue. Does nothing once the job is admitted."""
        if self.ticket:
            self.ticket.cancel()

    def wait(self) -> Job:
        timeout = self._spec.settings.reserve_timeout if self._spec.timeout is None else self._spec.timeout
        try:
            reservation = self.ticket.wait(timeout) if self.ticket else None
        except GpuShareError as error:
            self.give_up(str(error))
            raise
        return self._job(reservation)

    def give_up(self, reason: str) -> None:
        """Leave the queue, and have the history say why the job never ran."""
        recording.not_started(self._spec, self._queued, reason, self._id)
        self.cancel()

    @property
    def _queued(self) -> float:
        """Seconds so far, for a job that has had to wait."""
        return time.monotonic() - self._since if self.ticket and self.ticket.reason else 0

    def poll(self, patience: float) -> Job | None:
        """The job, if there is room now. Raises BusyError if the ledger stays locked for `patience` seconds."""
        reservation = self.ticket.poll(patience) if self.ticket else None
        return None if self.ticket and not reservation else self._job(reservation)

    def _job(self, reservation: Reservation | None) -> Job:
        spec, job, queued = self._spec, None, self._queued
        try:
            cards = reservation.cards if reservation else spec.cards
            if reservation:
                _announce(spec, reservation)
            settings = pinning.pinned(spec.settings, spec.environ) if cards else spec.settings
            hides = self._seeks_place or not spec.here
            added = environment.variables(spec, settings, cards, reservation, hides=hides)
            spec = replace(spec, settings=settings, always_guarded=spec.always_guarded or settings.mps)
            page, pages, status = control.pages_for(
                spec, self._own or self._id, cards, reservation, {**spec.environ, **added}
            )
            job = Job(spec, reservation, page, pages, status, added, queued)
            if not (spec.here or spec.reports_itself):
                require_guard(settings, status, any_program=True)
                if settings.mps or spec.environ.get(_env.MPS):
                    from gpu_share._job import mps

                    job.variables |= mps.variables(spec, pages, status, job.environment)
            return job
        except BaseException:
            if job:
                job.close()
            elif reservation:
                reservation.release()
            raise


def _with_figures(spec: JobSpec, *, sees_cards: bool) -> JobSpec:
    """Resolve `auto`. A process that has yet to load its guard must not ask NVML, which loads the driver."""
    if spec.need or not any(_settings.autos(spec.settings)):
        return spec
    from gpu_share._job import learned, room

    settings = learned.resolved(spec, room.most(spec) if sees_cards else None)
    for source in () if spec.here else learned.sources(settings):  # there the start line has it
        log.info("%s", source)
    return replace(spec, settings=settings)


def _announce(spec: JobSpec, reservation: Reservation) -> None:
    """A job that may take more than any one of its processes would otherwise be refused without a word."""
    numbering = _devices.selected(spec.environ)
    for card in reservation.cards:
        size = reservation.sizes[card.uuid]
        log.debug("reserved %s on %s (%s)", mib(size), card.name, card.uuid)
        if (each := reservation.process_caps.get(card.uuid)) and not spec.need:
            cap = _caps.cap(spec.settings, numbering.index(card), card)
            assert cap
            which = (
                "process without an override" if needs.capped_programs(spec.settings) else "of its processes"
            )
            log.info("the job has %s, but each %s only %s, by %s", mib(size), which, mib(each), cap.source)
            return
