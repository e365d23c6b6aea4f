"""How a job ended: what its launcher tells the supervisor, and what the supervisor makes of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class FirstProcessEnding(NamedTuple):
    """What the launcher has seen."""

    #: The first process's exit status, or minus its signal. None if nobody has seen it.
    status: int | None
    #: The last signal that asked the launcher to end the job.
    interrupted_by: int | None = None
    #: The most RAM that one of its processes had, or 0.
    host_peak: int = 0
    #: Whether the launcher has ended the job itself, or has had to let go of it.
    was_abandoned: bool = False

    @property
    def was_interrupted(self) -> bool:
        return self.was_abandoned or bool(self.interrupted_by and self.status)


class Refused(NamedTuple):
    """The last refusal of a job that then failed."""

    cap: int
    #: The setting that the cap comes from.
    source: str
    #: What was asked for, what was held, and the cap, in words.
    account: str


class Outcome(NamedTuple):
    """What a launcher passes on."""

    #: The exit status, or minus the signal. Never 0 for a job that the supervisor has stopped.
    status: int
    seconds: float = 0
    #: Whether its cap refused it memory. It may have coped.
    refused: bool = False
    #: What the witness has said.
    escapes: Sequence[str] = ()
    #: Why the supervisor has stopped it, if it has.
    stopped: str = ""
    #: Whether `gpu-share cancel` ended it.
    cancelled: bool = False
    interrupted_by: int | None = None
    refused_by: Refused | None = None
    #: If it failed after a fault of its MPS server, which may have been another job's: what happened.
    mps_fault: str = ""
    #: If it failed after the card had had no room for what its cap allowed: what happened.
    full_card: str = ""

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> "Outcome":
        """From JSON, which has made lists of the tuples."""
        outcome = cls(*fields)
        return outcome._replace(refused_by=Refused(*outcome.refused_by)) if outcome.refused_by else outcome
