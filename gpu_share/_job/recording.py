"""A job's record in the history, from its admission to its end. No fault here reaches the job."""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpu_share import _caps, _history
from gpu_share._devices import Card
from gpu_share._history import JobRecord, spool, tidying
from gpu_share._history.record import storable
from gpu_share._history.spool import OpenRecord
from gpu_share._log import log
from gpu_share._os import proc
from gpu_share._page import Page, folder
from gpu_share._sizes import KIB

if TYPE_CHECKING:
    from gpu_share._job.spec import JobSpec

#: The record of this very process, by its ID: a forked child is not the job.
_own: dict[int, OpenRecord] = {}
#: The pages of its job. There are several only if it has started a job inside its own, with a second JOB_LIMIT.
_pages: list[Page] = []


def begin(
    spec: "JobSpec", cards: Sequence[Card], page: Page | None, queued: float, job_id: str = ""
) -> OpenRecord | None:
    """A new record, or None if the history is off or cannot be written."""
    path = _history.location(spec.settings.history)
    if path is None or spec.reports_itself or sys.platform == "win32":
        return None
    record = JobRecord(
        page.job_id if page else job_id or folder.new_job_id(),
        storable(spec.program),
        time.time(),
        command=storable(spec.command),
        page=page.folder if page else "",
        parsed=spec.parsed_command,
        log=storable(spec.log_file),
        root=(spec.here and proc.identity(os.getpid())) or "",
    )
    try:
        opened = spool.begin(path, record.merged(_terms(spec, cards, queued)))
    except OSError as error:
        # A container's user often has no home, and has asked for no history.
        (log.warning if spec.settings.history else log.debug)(
            "the job is not recorded in %s: %s", path, error
        )
        return None
    tidying.now_and_then(opened, tidying.AT_START)
    return opened


def not_started(spec: "JobSpec", queued: float, reason: str, job_id: str = "") -> None:
    if record := own():
        record.note(reason=storable(reason), queued=queued)
    elif record := begin(spec, (), None, queued, job_id):
        tidying.end(record, verdict="not-started", reason=storable(reason))


def own() -> OpenRecord | None:
    return _own.get(os.getpid())


def enter(spec: "JobSpec", cards: Sequence[Card], page: Page | None, queued: float) -> OpenRecord | None:
    """This process is a job. It has one record, however often its settings change."""
    if record := own():
        record.note(**_terms(spec, cards, queued), page=page and page.folder)
    elif record := begin(spec, cards, page, queued):
        _own[os.getpid()] = record
        _pages.clear()
        atexit.register(_leave, record)
    _pages.extend([page] if page and page not in _pages else [])
    return record


def _leave(record: OpenRecord) -> None:
    """The record stays locked, for the guard has yet to note the exit status."""
    if record is not own():
        return
    import resource

    from gpu_share._history.tally import Tally
    from gpu_share._supervisor.commands import commanded
    from gpu_share._supervisor.refusal import if_failed, overriding_cap

    for page in (page for page in reversed(_pages) if page.generation >= 0):  # the first has seen the most
        tally = Tally()
        tally.look(page.descriptor)
        news = tally.news() | overriding_cap(page.limits, tally.highest_cap) | commanded(page)
        record.note(**news, if_failed=if_failed(page))
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    error = None if hasattr(sys, "ps1") or "IPython" in sys.modules else getattr(sys, "last_value", None)
    status = -2 if isinstance(error, KeyboardInterrupt) else 1 if error else None
    record.note(host_peak=peak * KIB, ended=time.time(), status=status, reason=error and type(error).__name__)
    tidying.now_and_then(record, tidying.AT_END)


def _terms(spec: "JobSpec", cards: Sequence[Card], queued: float) -> dict[str, Any]:
    """A percent has no size before its card is known. The guard's figure then stands in."""
    bounds, card = _caps.bounds(spec.settings), next(iter(cards), _caps.ANY_CARD)
    whole = [bounds["job_limit"]] if "job_limit" in bounds else list(bounds.values())
    size, source = _caps.lowest(whole, 0, card) or (None, whole[0].source if whole else "")
    return {
        "label": storable(spec.settings.label or ""),
        "cards": [card.uuid for card in cards],
        "queued": queued or None,
        "cap": size,
        "cap_source": storable(source),
    }
