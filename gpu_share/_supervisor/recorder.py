"""Keeping a job's record in the history up to date, from its start to its end."""

import signal
import time
from collections.abc import Collection
from typing import Any

from gpu_share._history import cancelling, tidying
from gpu_share._history.record import storable
from gpu_share._history.spool import OpenRecord
from gpu_share._history.tally import Tally
from gpu_share._page import Page
from gpu_share._supervisor import refusal
from gpu_share._supervisor.commands import commanded
from gpu_share._supervisor.outcome import FirstProcessEnding, Outcome
from gpu_share._supervisor.witness import Uses

_SAVE_SECONDS = 5.0
#: The status of a job that has passed its RAM limit, as a shell shows a process that was killed.
KILLED = 128 + signal.SIGKILL
#: The status of a job that has passed its time limit, as from the `timeout` command.
TIMED_OUT = 124


class JobRecorder:
    """Counts what a job uses. `path` is its record, or "" if the history is off."""

    def __init__(self, page: Page, path: str) -> None:
        self.tally = Tally()
        self._page, self._record = page, OpenRecord(path, -1) if path else None
        self._escapes: list[str] = []
        #: The status, verdict and reason, as far as they are known.
        self._ending: dict[str, Any] = {}
        self._saved = time.monotonic()

    def count(self, uses: Uses, pids: Collection[int]) -> None:
        """Take one look in. The record is saved now and then, in case we are killed together with the job."""
        self.tally.look(self._page.descriptor, {card.uuid: each for card, each in uses.items()}, pids)
        if time.monotonic() - self._saved >= _SAVE_SECONDS:
            self._save()

    def note_escape(self, message: str) -> None:
        self._escapes.append(message)

    def note_stop(self, reason: str, *, verdict: str = "", status: int | None = None) -> None:
        """Call this before the first signal: a reader takes the record as final once the job has ended."""
        self._ending = {"verdict": verdict, "reason": storable(reason), "status": status}
        self._save()

    def conclude(self, ending: FirstProcessEnding, mps_fault: str = "") -> Outcome:
        """What has become of the job, given how its first process ended."""
        self.tally.note_host(ending.host_peak)
        status, verdict = self._ending.get("status") or ending.status, self._ending.get("verdict", "")
        reason, cancelled = self._ending.get("reason", ""), cancelling.is_marked(self._page.folder)
        stopped = reason
        if verdict == "stopped":
            status = status if status and status > 0 else 1
        elif ending.was_interrupted and not reason:
            verdict = "interrupted"
        mps_fault = "" if verdict or reason or cancelled else mps_fault
        refused_by, full_card, reason = None, "", reason or mps_fault
        if status and not (verdict or reason or cancelled):
            verdict, reason = refusal.if_failed(self._page) or ("", "")
            full_card = refusal.full_card(self._page)
            refused_by = None if full_card else refusal.last(self._page)
        self._ending = {"status": status, "verdict": verdict, "reason": storable(reason)}
        self._save()
        return Outcome(
            status or 0,
            refused=bool(self._page.refusals) and not full_card,
            escapes=self._escapes,
            stopped=stopped,
            cancelled=cancelled,
            interrupted_by=ending.interrupted_by,
            refused_by=refused_by,
            mps_fault=mps_fault,
            full_card=full_card,
        )

    def keep_running(self, survivor: str) -> None:
        """Have the record show as running although the first process and the launcher may have gone."""
        if self._record and self._record.descriptor < 0:
            self._record.note(root=survivor)
            self._record.try_to_hold()

    def close(self) -> None:
        if self._record:
            tidying.end(self._record, **self._news())

    def _save(self) -> None:
        self._saved = time.monotonic()
        if self._record:  # a record's count never falls, so it leaves out refusals that may yet be taken back
            self._record.note(**self._news() | {"refusals": self.tally.lasting_refusals})

    def _news(self) -> dict[str, Any]:
        news = self.tally.news() | refusal.overriding_cap(self._page.limits, self.tally.highest_cap)
        return {**news, "escapes": self._escapes, **self._ending, **commanded(self._page)}
