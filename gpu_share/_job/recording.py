"""A job's record in the history, from its admission to its end. No fault here reaches the job."""

import atexit
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpu_share import _caps, _history
from gpu_share._devices import Card
from gpu_share._history import JobRecord, cancelling, spool
from gpu_share._history.record import BY_SET, storable
from gpu_share._history.spool import OpenRecord
from gpu_share._history.tally import Tally
from gpu_share._log import log
from gpu_share._os import proc
from gpu_share._page import Bound, Page
from gpu_share._page.limits import read_limit
from gpu_share._sizes import KIB

if TYPE_CHECKING:
    from gpu_share._job.spec import JobSpec

# A job that ends and finds so many records waiting moves them into the database. One that starts does so only
# where all jobs are killed. One in 16 looks.
_TIDIES_AT_END, _TIDIES_AT_START = 64, 1024

#: The record of this very process, by its ID: a forked child is not the job.
_own: dict[int, OpenRecord] = {}
#: The jobs' pages that it has made. Its waits are on the one with the reservation, which need not be the first.
_pages: list[Page] = []


def begin(spec: "JobSpec", cards: Sequence[Card], page: Page | None, queued: float) -> OpenRecord | None:
    """A new record, or None if the history is off or cannot be written."""
    path = _history.location(spec.settings.history)
    if path is None or not spec.is_recorded or sys.platform == "win32":
        return None
    record = JobRecord(
        spool.new_id(),
        storable(spec.program),
        time.time(),
        command=storable(spec.command),
        page=page.folder if page else "",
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
    _tidy_now_and_then(opened, _TIDIES_AT_START)
    return opened


def not_started(spec: "JobSpec", queued: float, reason: str) -> None:
    if record := own():
        record.note(reason=storable(reason), queued=queued)
    elif record := begin(spec, (), None, queued):
        end(record, verdict="not-started", reason=storable(reason))


def end(record: OpenRecord, **news: Any) -> None:
    record.note(ended=time.time(), **news)
    record.close()
    _tidy_now_and_then(record, _TIDIES_AT_END)


def commanded(page: Page) -> dict[str, Any]:
    """What `set` and `cancel` have done to the job, as fields of its record."""
    news: dict[str, Any] = cancelling.news(page.folder)
    if page.generation > 0:
        rules = (rule for rule in page.limits.rules if rule.source.endswith(BY_SET))
        each = [Bound(read_limit(rule.value), rule.source) for rule in rules]
        if cap := _caps.lowest([page.limits.job_limit] if page.limits.job_limit else each, 0, _caps.ANY_CARD):
            news |= {"cap": cap[0], "cap_source": storable(cap[1])}
    return news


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
    _pages.extend(filter(None, [page]))
    return record


def _leave(record: OpenRecord) -> None:
    """The record stays locked, for the guard has yet to note the exit status."""
    if record is not own():
        return
    import resource

    for page in (page for page in reversed(_pages) if page.generation >= 0):  # the first has seen the most
        tally = Tally()
        tally.look(page.descriptor)
        record.note(**tally.news(), **commanded(page))
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    error = None if hasattr(sys, "ps1") or "IPython" in sys.modules else getattr(sys, "last_value", None)
    status = -2 if isinstance(error, KeyboardInterrupt) else 1 if error else None
    record.note(host_peak=peak * KIB, ended=time.time(), status=status, reason=error and type(error).__name__)
    _tidy_now_and_then(record, _TIDIES_AT_END)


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


def _tidy_now_and_then(record: OpenRecord, least: int) -> None:
    if record.path.endswith("0.json") and len(spool.waiting(spool.history_of(record))) >= least:
        try:
            from gpu_share._history import store
        except ImportError:  # a Python built without SQLite
            spool.shed(spool.history_of(record))
        else:
            store.tidy(spool.history_of(record))
