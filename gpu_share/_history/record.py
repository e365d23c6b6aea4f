"""What is known of one job, and how that adds up to an outcome. Pure. Sizes are bytes; None is not known."""

import json
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpu_share._errors import GpuShareError
from gpu_share._masking import mask

VERSION = 2
OUTCOMES = (
    "succeeded",
    "failed",
    "refused",  # it failed after its cap had refused it memory
    "stopped",  # by gpu-share, for going past its cap or its time limit, or onto another job's card
    "interrupted",
    "ended",  # with a status that nobody saw
    "lost",  # killed together with whoever watched it
    "not-started",
    "running",
)
#: How the source of a cap ends if it was changed while the job ran.
BY_SET = " (from gpu-share set)"
#: What a shell means by these exit statuses. If a signal ends a command, the status is 128 plus the signal's number.
STATUS_MEANINGS = {
    126: "a command was not executable",
    127: "a command was not found",
    132: "a command crashed with an illegal instruction",
    134: "a command aborted",
    135: "a command crashed with a bus error",
    136: "a command crashed with an arithmetic error",
    137: "a command was killed with SIGKILL",
    139: "a command crashed with a segmentation fault",
}

_ASKED_TO_END = (
    -signal.SIGINT,
    -signal.SIGTERM,
    128 + signal.SIGTERM,
    -1,
)  # -1 is SIGHUP, which Windows lacks
_LONGEST_TEXT, _MOST_NOTES = 500, 10
# Several processes may each know a part of these, and none of them ever falls.
_RISING = (
    *("ended", "peak", "host_peak"),
    *("refusals", "waits", "wakes", "waited", "parked", "held_back"),
)


class HistoryError(GpuShareError):
    """The history cannot be read."""


def damaged(path: object, error: Exception) -> HistoryError:
    return HistoryError(
        f"the history {path} is damaged ({error}); move it away, or name another file in GPU_SHARE_HISTORY"
    )


class JobRecord(NamedTuple):
    """A job as it is kept until it reaches the database. Times are seconds since 1970."""

    id: str
    program: str
    started: float
    label: str = ""
    command: str = ""
    cards: Sequence[str] = ()
    ended: float | None = None
    #: Seconds in the queue before its start. `waited` and `waits` are of the time after it.
    queued: float = 0

    #: JOB_LIMIT if there is one, else `process_cap`.
    cap: int | None = None
    cap_source: str = ""
    process_cap: int | None = None
    #: Of all its processes together, on the fullest card. What was `needed` leaves out what was only cached.
    peak: int | None = None
    needed: int | None = None
    process_needed: int | None = None
    host_peak: int | None = None
    #: By the override key of each program seen on a card: what it needed, its cap, and its refusals.
    steps: Mapping[str, list[int]] = {}
    refusals: int = 0
    waits: int = 0
    wakes: int = 0
    waited: float = 0
    parked: float = 0
    escapes: Sequence[str] = ()

    #: The exit status, or minus the signal.
    status: int | None = None
    #: An outcome that the status does not tell, and the reason for it.
    verdict: str = ""
    reason: str = ""

    #: The folder of its control page, its first process, and `BOOT/NAMESPACE/HOST`, where that has its ID.
    page: str = ""
    root: str = ""
    place: str = ""

    # Format 1 ends here.
    #: The fields of a `commands.Command`.
    parsed: Sequence[Any] = ()
    #: The programs that used a GPU themselves, in the order in which they first did. Unlike `steps`, their figures
    #: leave out the programs that they started.
    users: Mapping[str, list[int]] = {}
    #: Seconds for which its launches waited for jobs of a higher priority.
    held_back: float = 0
    #: The file in which a batch has kept its output.
    log: str = ""
    #: A verdict and a reason that count only if it fails. A Python that is ending does not yet know its status.
    if_failed: Sequence[str] = ()

    def explained(self) -> "JobRecord":
        """With `if_failed` applied. A reason that it has already, such as an exception's name, comes first."""
        if self.verdict or not self.if_failed or self.outcome(live=False) not in ("failed", "refused"):
            return self
        verdict, why = self.if_failed
        reason = self.reason if why in self.reason else "; ".join(filter(None, (self.reason, why)))
        return self._replace(verdict=verdict, reason=reason)

    def outcome(self, *, live: bool) -> str:
        if live:
            return "running"
        if self.verdict:
            return self.verdict
        if self.status is None:
            return "ended" if self.ended else "lost"
        if self.status in _ASKED_TO_END:
            return "interrupted"
        return "succeeded" if not self.status else "refused" if self.refusals else "failed"

    def merged(self, news: dict[str, Any]) -> "JobRecord":
        """With what one more observer knows."""
        known = {name: value for name, value in news.items() if value not in (None, "", [], {})}
        known |= {name: max(known[name], getattr(self, name) or 0) for name in _RISING if name in known}
        known |= {"reason": storable(known["reason"])} if "reason" in known else {}
        known["steps"] = {**self.steps, **known.get("steps", {})}
        escapes = dict.fromkeys([*self.escapes, *map(storable, known.get("escapes", ()))])
        known["escapes"] = list(escapes)[:_MOST_NOTES]
        return self._replace(**known)


class Counters(NamedTuple):
    """Sums over all jobs that there have been, those that run included. They never fall."""

    label: str
    card: str
    refusals: int
    waits: int
    wakes: int
    held_back_seconds: float = 0


def storable(text: str) -> str:
    """Without secrets, short, and valid UTF-8 even if it holds a file name that is not."""
    return mask(text)[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()


def encode(record: JobRecord) -> bytes:
    return json.dumps({"version": VERSION, **record._asdict()}, separators=(",", ":")).encode()


def decode(data: bytes) -> JobRecord:
    """Raises ValueError for a text that is damaged, and HistoryError for one of a later version."""
    try:
        found = json.loads(data)
        if found["version"] > VERSION:
            raise HistoryError("it comes from a later version of gpu-share")
        fields = JobRecord._fields[: JobRecord._fields.index("parsed") if found["version"] == 1 else None]
        return JobRecord(*(found[name] for name in fields))
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not a job's record: {error!r}") from None
