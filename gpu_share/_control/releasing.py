"""Having idle jobs give back now what their IDLE mode allows.

The order is a deadline on the job's page, which is renewed while we wait. So it ends by itself if we are killed.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_share._control import pages
from gpu_share._control.jobs import KnownJob
from gpu_share._control.pages import PageReading
from gpu_share._ledger import Ledger
from gpu_share._ledger.record import RESTING, WORKING
from gpu_share._os import proc
from gpu_share._page.members import NOT_WANTED, Member, State
from gpu_share._sizes import mib

_STEP_SECONDS, _ORDER_SECONDS = 0.02, 1.0
# For a job that rests to leave the card, and for its supervisor to tell the ledger.
_LEAVING_SECONDS, _SETTLING_SECONDS = 120.0, 2.0


class Outcome(NamedTuple):
    """`text` follows the job's ID."""

    job: KnownJob
    text: str
    has_failed: bool = False


def release(ledger: Ledger, jobs: Sequence[KnownJob], timeout: float) -> Iterator[Outcome]:
    """Release jobs together, and say how each went. One that works has `timeout` seconds to pause."""
    start, ordered = time.monotonic(), []
    for job in jobs:
        if reason := _refusal(job):
            yield Outcome(job, reason, has_failed=True)
        else:
            ordered.append(job)
    try:
        while ordered:
            for job in ordered:
                _order(job, _ORDER_SECONDS)
            time.sleep(_STEP_SECONDS)
            for job in ordered[:]:
                if outcome := _look(ledger, job, time.monotonic() - start, timeout):
                    ordered.remove(job)
                    _order(job, 0)
                    yield outcome
    finally:
        for job in ordered:
            _order(job, 0)


def _refusal(job: KnownJob) -> str | None:
    if job.is_waiter:
        return "still waits, and holds nothing"
    if not job.page:
        return "cannot be reached from here; if it runs in a container, release it there"
    rules = (rule for page in (job.page, *pages.read_inside(job.page)) for rule in page.limits.rules)
    if not any(rule.setting == "idle" and rule.value != "keep" for rule in rules):
        return "keeps its memory while it is idle; start it with --idle trim, swap or park"
    with contextlib.suppress(OSError, ValueError), pages.opened(job.page.folder) as page:
        if not page.has_guard:
            return "runs without gpu-share's guard, which is what gives memory back; gpu-share check says why"
    return None


def _order(job: KnownJob, seconds: float) -> None:
    assert job.page
    with contextlib.suppress(OSError, ValueError), pages.opened(job.page.folder) as page:
        page.order_release(seconds)


def _look(ledger: Ledger, job: KnownJob, waited: float, timeout: float) -> Outcome | None:
    """None while there is more to wait for."""
    assert job.page
    page = pages.read(job.page.folder)
    if not page:
        return Outcome(job, "has ended")
    members = [member for member in page.members if member.held or member.state == State.PARKED]
    staying = [member for member in members if not _has_left(member)]
    held = mib(sum(member.held - member.parked for member in members))
    if not members:
        return Outcome(job, "holds no GPU memory")
    if any(proc.is_stopped(member.pid) for member in staying):
        return Outcome(
            job, f"is suspended, and holds {held}; continue it with fg or SIGCONT", has_failed=True
        )
    if not all(member.state == State.RESTING for member in staying):
        doing = "waiting for room" if all(m.state != State.WORKING for m in staying) else "working"
        late = f"is still {doing} after {timeout:g} s, and holds {held}; try again, or raise --timeout"
        return Outcome(job, late, has_failed=True) if waited >= timeout else None
    if not page.limits.room and not all(member.hindrance == NOT_WANTED for member in members):
        reason = "it has no reservation; start it with gpu-share run and a cap, or set GPU_SHARE_RESERVE"
        return Outcome(job, f"rests, but {held} stays on the GPU: {reason}", has_failed=True)
    if not staying:
        _await_ledger(ledger, job, (WORKING, RESTING) if any(m.parked for m in members) else (WORKING,))
        moved = mib(sum(member.parked for member in members))
        return Outcome(job, f"has moved {moved} to host RAM, and holds {held} of GPU memory")
    if any(member.hindrance == NOT_WANTED for member in staying):
        _await_ledger(ledger, job, (WORKING,))
        return Outcome(job, f"has given back its caches, and holds {held} of GPU memory")
    if reason := _objection(page, is_late=waited >= timeout + _LEAVING_SECONDS):
        return Outcome(job, f"rests, but {held} stays on the GPU: {reason}", has_failed=True)
    return None


def _has_left(member: Member) -> bool:
    """One that swaps has left once nothing that can move is on the card, even if nothing ever was."""
    has_nothing_to_move = member.swaps and member.state == State.RESTING and not member.hindrance
    return bool(member.state == State.PARKED or has_nothing_to_move) and not member.movable


def _objection(reading: PageReading, *, is_late: bool) -> str:
    with contextlib.suppress(OSError, ValueError), pages.opened(reading.folder) as page:
        return page.objection or ("it has not left the GPU in time" if is_late else "")
    return ""


def _await_ledger(ledger: Ledger, job: KnownJob, past_states: Sequence[str]) -> None:
    """So that a job which is started next finds the room."""
    deadline = time.monotonic() + _SETTLING_SECONDS
    while job.entry and time.monotonic() < deadline:
        if not any(e.name == job.entry.name and e.record.state in past_states for e in ledger.entries()):
            return
        time.sleep(_STEP_SECONDS)
