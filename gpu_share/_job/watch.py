"""Watching over one running job: the witness, its record, and putting back what it needs to stay held.

It imports neither the settings nor pydantic, since a helper runs it for jobs that have no launcher.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gpu_share import _env, _page
from gpu_share._devices.sampling import Sample
from gpu_share._history import cancelling
from gpu_share._history.record import JobRecord
from gpu_share._history.spool import OpenRecord
from gpu_share._history.tally import Tally
from gpu_share._job import recording, refusal
from gpu_share._job.witness import Uses, Witness
from gpu_share._ledger import Reservation, members
from gpu_share._log import log
from gpu_share._os import detached, proc
from gpu_share._os.tree import Tree
from gpu_share._page import Page, folder

# A short job must be seen at all, and an excess twice within a second.
_BRISK, _BRISK_FOR, _SETTLED = 0.05, 2.0, 0.3
# While every member rests, a look asks NVML only if the job may have a new process or thread, as when CUDA starts.
# It goes further only if the job's memory or its page has changed, and else now and then.
_IDLE, _IDLE_LOOK_SECONDS = 0.65, 10.0
_FEW_BIRTHS = 100
_PUBLISH_SECONDS, _SAVE_SECONDS, _TOUCH_SECONDS = 1.0, 5.0, 60.0
# For this long, process IDs cannot have gone all the way round.
_YOUNG_SECONDS = 2


class Origin(NamedTuple):
    """What tells whose a process is."""

    line: list[proc.Process]
    pages: list[str]
    reservations: list[str]

    @classmethod
    def of(cls, pid: int) -> "Origin":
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
        #: Its record in the history, what has been counted for that, and how it ended.
        self.record: OpenRecord | None = None
        self.tally = Tally()
        self.ending: dict[str, Any] = {}
        #: Whether there is no launcher to say that the cap has refused it.
        self.names_refusal = False
        self.since = self._looked = self._examined = time.monotonic()
        self.say: Callable[[str], None] = self._say
        self._older_pid, self._published, self._touched = proc.newest_pid(), self.since, self.since
        self._saved, self._newest_pid = self.since, 0
        self._uses: Uses = {}
        self._page_changed = 0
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
        if self.record:
            self.record.note(root=self.root)

    def has(self, origin: Origin) -> bool:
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
        found = Tree(lambda each: each.identity in identities or self.has(Origin.of(each.pid)), self.root)
        found.refresh()
        return found

    @property
    def due(self) -> float:
        """When the next look is. All are on one grid, so that many jobs share a sample."""
        step = _IDLE if self.is_idle else _BRISK if self._looked - self.since < _BRISK_FOR else _SETTLED
        return (self._looked // step + 1) * step

    @property
    def is_idle(self) -> bool:
        return self.tally.is_idle and not (self._witness and self._witness.has_suspects)

    def wants_sample(self, now: float, newest_pid: int) -> bool:
        return not self._is_unchanged(now) or self._may_have_grown(newest_pid)

    def _may_have_grown(self, newest_pid: int) -> bool:
        """A few new process IDs are cheaper to examine than the cards."""
        born, self._newest_pid = range(self._newest_pid + 1, newest_pid + 1), newest_pid
        if not newest_pid or born.stop < born.start or len(born) > _FEW_BIRTHS:
            return True
        living = (each for pid in born if os.path.exists(f"/proc/{pid}") and (each := proc.process(pid)))
        return any(map(self._may_have, living))

    def _may_have(self, process: proc.Process) -> bool:
        """A job's process names its page, unless it has escaped; then its parent does, or is the first process."""
        root = proc.pid_of(self.root)
        if self._session == process.session != 0 or process.parent in (self._adopter, root) or not self.page:
            return True
        if os.path.exists(f"/proc/{root}/task/{process.pid}"):
            return True
        return any(self.page.folder in folder.carried(pid) for pid in (process.pid, process.parent))

    def look(self, sample: Sample, uses: Uses, newest_pid: int) -> None:
        """`uses` is the job's own part of `sample`."""
        self._newest_pid, now = newest_pid, sample.time
        if uses == self._uses and self._is_unchanged(now):
            self.glance(now)
            return
        self._uses, self._looked, self._examined = uses, now, now
        if self.page and self.witnesses:
            self._witness = self._witness or Witness(self.page, expects_guard=self.expects_guard)
            self._act_on(self._witness.look(uses, proc.pid_of(self.root) if self.spares_root else 0))
        self._count(uses)
        self._restore(now)
        if now - self._saved >= _SAVE_SECONDS:
            self._saved = now
            self.save()
        if self.reservation and now - self._published >= _PUBLISH_SECONDS:
            self._published = now
            self.reservation.publish(sample)

    def glance(self, now: float) -> None:
        """For an idle job: keep its published use fresh, and see that nothing has been removed."""
        assert self.page
        self._looked, earlier = now, self._page_changed
        try:
            if self.reservation:
                os.utime(self.reservation.path)
            self._page_changed = os.stat(self.page.folder).st_mtime_ns
        except OSError:
            earlier = -1
        if earlier != self._page_changed or self.host_job or self.awaits_host_job:
            self._restore(now)

    def _is_unchanged(self, now: float) -> bool:
        """Whether the job is idle, and its page and its record in the ledger say what the last full look found."""
        is_recent = now - self._examined < _IDLE_LOOK_SECONDS
        is_published = not self.reservation or self._published == self._examined
        return bool(
            self.is_idle
            and is_recent
            and is_published
            and self.page
            and not self.tally.has_changed(self.page.descriptor)
        )

    def save(self) -> JobRecord | None:
        """Bring the record up to date, for a job that may yet be killed with us."""
        news = self._news() | {"refusals": self.tally.lasting_refusals}  # a record's count never falls
        return self.record.note(**news) if self.record else None

    def refusing_cap(self) -> tuple[int, str] | None:
        """The cap that has refused the job, and its source, unless the job was cancelled anyway."""
        return (
            refusal.cap(self.page.limits, self.tally.refused_cap)
            if self.page and self.page.refusals and not self.is_cancelled
            else None
        )

    def _count(self, uses: Uses) -> None:
        others = self.known or ([proc.pid_of(self.root)] if self.root else [])
        by_uuid = {card.uuid: each for card, each in uses.items()}
        self.tally.look(self.page.descriptor if self.page else None, by_uuid, others)

    def _news(self) -> dict[str, Any]:
        commanded = recording.commanded(self.page) if self.page else {}
        return {**self.tally.news(), "escapes": self.escapes, **self.ending, **commanded}

    @property
    def is_cancelled(self) -> bool:
        return bool(self.page and cancelling.is_marked(self.page.folder))

    def conclude(self) -> None:
        """The first process has ended, so what was seen once will not be seen again."""
        if self._witness:
            self._act_on(self._witness.look({}))
        self._count({})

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
        return [each.identity for each in living if each.started >= born and self.has(Origin.of(each.pid))]

    def close(self, *, remove: bool) -> None:
        """Let go of the page and the reservation, and with `remove` take them away unless somebody holds them."""
        if self.record:
            recording.end(self.record, **self._news())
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
