"""What a supervisor is told of a job, and starting one for a program that is its own job."""

import logging
import os
import time
from collections.abc import Callable, Sequence

from gpu_share import _page, _settings
from gpu_share._devices.visibility import CUDA, HIP, ORDER, ROCR
from gpu_share._errors import NotEnforcedError
from gpu_share._host_memory import limit
from gpu_share._host_memory.limit import RamLimit
from gpu_share._job import reserving
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._membership import Membership
from gpu_share._os import marks, mps, proc
from gpu_share._page import Page
from gpu_share._page.limits import PENDING
from gpu_share._settings import Settings
from gpu_share._supervisor import description, link
from gpu_share._supervisor.description import JobDescription, TimeLimit

# Why this process has no supervisor, if it has tried to start one.
_failures: list[OSError] = []
# The jobs whose supervisors a thread of this process looks after.
_kept: set[str] = set()


def describe(
    spec: JobSpec, page: Page, reservation: Reservation | None, record: str, has_guard: bool
) -> JobDescription:
    """All but who the job's processes are, and its RAM limit."""
    settings, room = spec.settings, page.limits.room
    return JobDescription(
        Membership(page=page.folder, reservation=reservation.name if reservation else ""),
        record=record,
        is_witnessed=not spec.reports_itself,
        expects_guard=has_guard,
        visibility={name: spec.environ[name] for name in (CUDA, ORDER, ROCR, HIP) if name in spec.environ},
        time_limit=_time_limit(spec),
        reservation=reservation.describe() if reservation else (),
        late_request=reserving.late_request(spec) if room and room.placing == PENDING else None,
        idle_after=None if settings.idle == "keep" or not page.has_guard else settings.idle_after,
        uses_mps=settings.mps,
        is_quiet=not log.isEnabledFor(logging.INFO),
    )


def _time_limit(spec: JobSpec) -> TimeLimit | None:
    if not (seconds := spec.settings.time_limit) or spec.reports_itself:
        return None
    return TimeLimit(seconds, _settings.describe(spec.settings, "time_limit"), time.monotonic() + seconds)


def has_new_time_limit(spec: JobSpec, pages: Sequence[Page]) -> bool:
    """Whether the job has a time limit, and no job around has one that is as short."""
    if not (own := _time_limit(spec)):
        return False
    jobs = filter(None, (description.read(page.folder) for page in pages))
    return not any(job.time_limit and job.time_limit.seconds <= own.seconds for job in jobs)


def time_limit_not_enforced(settings: Settings, cause: object) -> NotEnforcedError:
    return NotEnforcedError(
        f"{_settings.describe(settings, 'time_limit')} cannot be enforced, since the job has no supervisor "
        f"({cause}); mend that, or remove the limit"
    )


def ram_limit_in_force(pages: Sequence[Page]) -> RamLimit | None:
    """The lowest limit of the jobs that this process is in. A variable proves nothing: sbatch copies them all."""
    jobs = filter(None, (description.read(page.folder) for page in pages))
    return min(
        (job.ram for job in jobs if job.ram and job.membership.has_line(proc.ancestry(os.getpid()))),
        default=None,
    )


def new_ram_limit(settings: Settings, pages: Sequence[Page]) -> int | None:
    """The size of the settings' RAM limit, unless one that is as low holds already."""
    size = settings.host_memory_limit
    in_force = ram_limit_in_force(pages) if size else None
    return None if size and in_force and in_force.size <= size else size


def prepare_ram_limit(spec: JobSpec, page: Page) -> RamLimit:
    """Raises OSError."""
    # A cgroup kills without warning, and would leave us no time to end an MPS client safely.
    may_be_client = spec.settings.mps or mps.is_running(mps.pipe_folder(spec.environ))
    size = spec.settings.host_memory_limit or 0
    return RamLimit.prepare(size, _source(spec), page.job_id, wants_cgroup=not may_be_client)


def _source(spec: JobSpec) -> str:
    return _settings.describe(spec.settings, "host_memory_limit")


def take_on_ram_limit(job: JobDescription) -> None:
    """Call this in the job's first process."""
    assert job.ram
    marks.take(job.membership.mark)
    job.ram.enter()


def why_unsupervised() -> object:
    return _failures[-1] if _failures else "the job's temporary folder cannot be written"


def start_for_this_process(spec: JobSpec, page: Page, describe_now: Callable[[], JobDescription]) -> None:
    """This process is the job's first. If the job has a supervisor already, one that knows the news replaces it."""
    job, earlier = describe_now(), description.read(page.folder)
    signs = job.membership._replace(root=proc.identity(os.getpid()) or "", was_entered=True)
    if earlier:
        signs = signs._replace(mark=earlier.membership.mark)
        job = job._replace(ram=earlier.ram, reservation=job.reservation or earlier.reservation)
        times = filter(None, (earlier.time_limit, job.time_limit))
        job = job._replace(time_limit=min(times, key=lambda each: each.deadline, default=None))
    unchanged = job = job._replace(membership=signs)
    try:
        if size := new_ram_limit(spec.settings, _page.around(os.environ)):
            ram = (
                job.ram._replace(size=size, source=_source(spec))
                if job.ram
                else prepare_ram_limit(spec, page)
            )
            job = job._replace(ram=ram, membership=signs._replace(mark=signs.mark or marks.new()))
        if job == earlier:
            return
        job.write(page.folder)
        page.keep()
        if size:
            link.SupervisorLink(page.folder).close()
            take_on_ram_limit(job)
        else:
            link.start_own(page.folder, is_urgent=bool(page.limits.room or job.ram))
    except OSError as error:
        _failures.append(error)
        log.debug("the job has no supervisor: %s", error)
        if os.path.isdir(page.folder):
            unchanged._replace(time_limit=earlier and earlier.time_limit).write(page.folder)
        return
    if os.getpid() == 1 and job.ram:
        limit.let_the_supervisor_end_init()
    if (job.ram or job.reservation or job.time_limit) and page.folder not in _kept:
        _kept.add(page.folder)
        link.keep_own(page.folder, page.restore)
