"""What the scheduler asks of the place where jobs run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpu_share._batch.joblist import ListedJob
from gpu_share._batch.plans import Ceiling, JobPlan
from gpu_share._supervisor.outcome import Refused


@dataclass(frozen=True, eq=False)
class Attempt:
    """One run of a job. Its output is added to `log`."""

    job: ListedJob
    plan: JobPlan
    log: Path
    number: int = 1
    #: The cap that refused the attempt before, in bytes.
    refused_at: int | None = None
    #: The error that ended the attempt before, if it did not seem to be about memory.
    earlier_error: bytes | None = None
    #: How many of the reruns that `--retries` allows have been used.
    retries: int = 0

    def note(self, message: str) -> None:
        """Add a line of ours to the log, if it can be written: the summary says the same."""
        with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"gpu-share: {message}\n")


@dataclass(frozen=True)
class AttemptEnding:
    """How an attempt ended."""

    #: The exit status, or minus the signal; None if the command did not run to an end, for `problem`.
    status: int | None
    seconds: float = 0
    #: Whether its cap refused it memory. It may have coped.
    refused: bool = False
    gpu: str | None = None
    #: With a status, why the supervisor has stopped it.
    problem: str | None = None
    #: Whether `gpu-share cancel` ended it.
    cancelled: bool = False
    #: What the witness has written to its log.
    escapes: tuple[str, ...] = ()
    refused_by: Refused | None = None
    #: The program that `status` is from, if the shell itself reported success.
    failed_step: str | None = None
    #: Whether it failed after a fault of its MPS server, which may have been another job's.
    has_mps_fault: bool = False
    #: As in the supervisor's `Outcome`.
    full_card: str = ""


class Executor(Protocol):
    """Runs attempts, on this machine or on a cluster."""

    #: Why the attempt last offered has not started.
    obstacle: str

    def check(self, plan: JobPlan) -> None:
        """Raise SettingsError if no GPU could ever take a job of this plan."""

    def width(self, *, capped: bool) -> int:
        """How many jobs to run at once when the user does not say."""

    def ceiling(self) -> Ceiling:
        """The most that a rerun could get."""

    def take_over(self, logs: Path) -> None:
        """End the jobs that a killed batch with this folder of logs has left running."""

    def offer(self, attempt: Attempt) -> bool:
        """Start the attempt if there is room. If not, it keeps its place until another is offered."""

    def withdraw(self) -> None:
        """Give up the place of the attempt that was last offered and has not started."""

    def collect(self, timeout: float) -> list[tuple[Attempt, AttemptEnding]]:
        """The attempts that have ended, after waiting up to `timeout` for the first."""

    def job_ids(self) -> dict[str, Attempt]:
        """The attempts that run or wait on this machine, by the IDs that `status` shows."""

    def stop(self, signal: int, impatient: Callable[[], bool], grace: float) -> None:
        """End every running job: by the signal, then by force after `grace` seconds or once `impatient`."""


class RoundRobin:
    """Deals cards in turn to jobs that reserve nothing, passing over a card while another has fewer."""

    def __init__(self) -> None:
        self._hands: dict[Attempt, str] = {}
        self._turns: dict[str, int] = {}
        self._dealt = 0

    def deal(self, attempt: Attempt, cards: Iterable[str]) -> str:
        """The card for an attempt, which counts against it until `take_back`."""
        busy = Counter(self._hands.values())
        card = min(cards, key=lambda uuid: (busy[uuid], self._turns.get(uuid, 0)))
        self._dealt += 1
        self._hands[attempt], self._turns[card] = card, self._dealt
        return card

    def take_back(self, attempt: Attempt) -> None:
        """The attempt has ended."""
        self._hands.pop(attempt, None)
