"""Watching over running jobs: the witness, and putting back what they need to stay held.

It imports neither the settings nor pydantic, since a helper runs it for jobs that have no launcher.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from gpu_share import _env, _page
from gpu_share._devices import sampling
from gpu_share._devices.sampling import Sample
from gpu_share._job.witness import Witness
from gpu_share._ledger import Reservation, members
from gpu_share._log import log
from gpu_share._os import detached, proc
from gpu_share._os.tree import Tree
from gpu_share._page import Page, folder

# A short job must be seen at all, and an excess twice within a second.
_BRISK, _BRISK_FOR, _SETTLED = 0.05, 2.0, 0.3
_PUBLISH_SECONDS, _TOUCH_SECONDS = 1.0, 60.0
# For this long, process IDs cannot have gone all the way round.
_YOUNG_SECONDS = 2


class _Origin(NamedTuple):
    """What tells whose a process is."""

    line: list[proc.Process]
    pages: list[str]
    reservations: list[str]

    @classmethod
    def of(cls, pid: int) -> "_Origin":
        """The nearest of a process and its ancestors to name its pages speaks for it. To name none is to leave."""
        line = proc.ancestry(pid)
        named = (proc.variable(each.pid, _env.JOB, "?") for each in line)
        pages = next((text for text in named if text != "?"), "?")
        return cls(line, pages.split(":"), members.carried(pid)) if pages else cls([], [], [])


class Watch:
    """One job under supervision."""

    def __init__(self, page: Page | None, reservation: Reservation | None, *, strict: bool) -> None:
        self.page, self.reservation, self.strict = page, reservation, strict
        self.witnesses, self.expects_guard, self.spares_root = True, False, False
        #: The identity of the first process, and the host memory limit that it has started.
        self.root = self.host_job = ""
        self.awaits_host_job = False
        #: Where the job's stderr goes, if not to ours.
        self.log_file: Path | None = None
        #: Members by ID, where somebody keeps track of them.
        self.known: Collection[int] = ()
        self.escapes: list[str] = []
        self.stopped = False
        self.since = time.monotonic()
        self.say: Callable[[str], None] = self._say
        self._older_pid, self._published, self._touched = proc.newest_pid(), self.since, self.since
        self._adopter = self._session = 0
        self._witness: Witness | None = None
        self._said: set[str] = set()

    def started(self, pid: int, *, adopts: bool, log_file: Path | None) -> None:
        """The first process is a child of ours. We have its orphans, or with `log_file` it leads a session."""
        first = proc.process(pid, ended=True)
        self.root, self.log_file = first.identity if first else "", log_file
        self._adopter, self._session = os.getpid() if adopts else 0, pid if log_file else 0
        if self.reservation:
            self.reservation.started(pid)

    def has(self, origin: _Origin) -> bool:
        """Whether a process is the job's. Any one sign may have been lost."""
        if not origin.line or origin.line[0].name in detached.HELPERS or origin.line[0].pid == os.getpid():
            return False
        born = int(self.root.partition("-")[2] or 0)
        return (
            bool(self.page and self.page.folder in origin.pages)
            or bool(self.reservation and self.reservation.name in origin.reservations)
            or any(
                each.identity == self.root
                or each.pid in self.known
                or (self._session and each.session == self._session)
                or (self._adopter and each.parent == self._adopter and each.started >= born)
                for each in origin.line
            )
        )

    def tree(self, known: Iterable[str] = ()) -> Tree:
        """The job's processes, among them those with the `known` identities."""
        identities = set(known)
        found = Tree(lambda each: each.identity in identities or self.has(_Origin.of(each.pid)), self.root)
        found.refresh()
        return found

    def look(self, sample: Sample, origin_of: Callable[[int], _Origin]) -> None:
        if self.page and self.witnesses:
            self._witness = self._witness or Witness(self.page, expects_guard=self.expects_guard)
            uses = {
                card: {pid: use for pid, use in (processes or {}).items() if self.has(origin_of(pid))}
                for card, processes in sample.processes.items()
            }
            self._act_on(self._witness.look(uses, proc.pid_of(self.root) if self.spares_root else 0))
        self._restore(sample.time)
        if self.reservation and sample.time - self._published >= _PUBLISH_SECONDS:
            self._published = sample.time
            self.reservation.publish(sample)

    def conclude(self) -> None:
        """The first process has ended, so what was seen once will not be seen again."""
        if self._witness:
            self._act_on(self._witness.look({}))

    def survivors(self) -> list[str]:
        """The identities of the job's living processes. A short job's are among the newest, which spares a walk."""
        if not (self.root and (self.page or self.reservation)):
            return []
        newest = proc.newest_pid()
        young = (
            time.monotonic() - self.since < _YOUNG_SECONDS and newest and 0 <= newest - self._older_pid < 500
        )
        living = filter(
            None, map(proc.process, range(self._older_pid + 1, newest + 1) if young else proc.pids())
        )
        born = int(self.root.partition("-")[2])
        return [each.identity for each in living if each.started >= born and self.has(_Origin.of(each.pid))]

    def close(self, *, remove: bool) -> None:
        """Let go of the page and the reservation, and with `remove` take them away unless somebody holds them."""
        if self.reservation:
            self.reservation.release(remove=remove)
        if self.page:
            _page.discard(self.page)
            if remove and not folder.is_held(self.page.folder):
                folder.remove(self.page.folder)

    def _act_on(self, escapes: list[str]) -> None:
        self.escapes += escapes
        for escape in escapes:
            self.say(escape + (". The job is stopped because of GPU_SHARE_STRICT" if self.strict else ""))
        if escapes and self.strict:
            self.stopped = True
            self.tree().kill()

    def _restore(self, now: float) -> None:
        steps = {
            "the job's control page": self.page.restore if self.page else None,
            "the job's record in the ledger": self.reservation.restore if self.reservation else None,
            "the watcher of the job's RAM": self._revive_ram_watcher,
        }
        for what, restore in steps.items():
            try:
                if restore and restore():
                    self._say_once(f"{what} had gone, and is back")
            except OSError as error:
                if self._is_news(message := f"{what} has gone and cannot be brought back: {error}"):
                    self._act_on([message])
        if self.page and now - self._touched >= _TOUCH_SECONDS:
            self._touched = now
            self.page.touch()

    def _revive_ram_watcher(self) -> bool:
        if not (self.host_job or self.awaits_host_job):
            return False
        from gpu_share._host_memory import job

        if not self.host_job:  # the first process starts it, and then execs with the variable
            text = proc.variable(proc.pid_of(self.root), _env.HOST_JOB)
            self.host_job = text if f",{self.root}," in text else ""
        if not job.lacks_watcher(self.host_job):
            return False
        with self.log_file.open("ab") if self.log_file else open(os.dup(2), "wb") as stderr:
            self.host_job = job.revive(self.host_job, stderr.fileno())
        return True

    def _is_news(self, message: str) -> bool:
        is_new = message not in self._said
        self._said.add(message)
        return is_new

    def _say_once(self, message: str) -> None:
        if self._is_news(message):
            self.say(message)

    def _say(self, message: str) -> None:
        if self.log_file is None:
            log.error("%s", message)
            return
        with (
            contextlib.suppress(OSError),
            self.log_file.open("a", encoding="utf-8", errors="replace") as file,
        ):
            file.write(f"gpu-share: {message}\n")


class Supervisor:
    """Takes one sample for all its jobs, and for `each`, who may want one every `interval` seconds."""

    def __init__(self, each: Callable[[Sample], None] | None = None, interval: float = 0) -> None:
        self.watches: set[Watch] = set()
        self._each, self._interval = each, interval
        self._sample_due = time.monotonic() if each else float("inf")
        self._looked = time.monotonic()
        self._origins: dict[int, _Origin] = {}

    @property
    def pause(self) -> float:
        """Seconds until the next look is due."""
        return max(0.0, min(self._sample_due, self._watch_due()) - time.monotonic())

    def look(self, *, last: bool = False) -> None:
        """Do what is due. The `last` look is for `each` alone."""
        now = time.monotonic()
        samples = self._each is not None and (last or now >= self._sample_due)
        watches = not last and now >= self._watch_due()
        if not (samples or watches):
            return
        sample = sampling.sample()
        if samples and self._each:
            self._each(sample)
            self._sample_due = max(self._sample_due + self._interval, time.monotonic())
        if watches:
            self._looked = now
            # A process keeps its origin for as long as it stays on a card.
            listed = {pid for processes in sample.processes.values() for pid in processes or ()}
            self._origins = {pid: self._origins.get(pid) or _Origin.of(pid) for pid in listed}
            for watch in self.watches:
                watch.look(sample, self._origins.__getitem__)

    def _watch_due(self) -> float:
        youngest = max((watch.since for watch in self.watches), default=None)
        if youngest is None:
            return float("inf")
        return (
            max(self._looked, youngest) + _BRISK
            if self._looked - youngest < _BRISK_FOR
            else self._looked + _SETTLED
        )
