"""The cards and the jobs at one moment, as `status` and `metrics` give them. Sizes are bytes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu_share import _caps, _devices
from gpu_share._control import batches, jobs, pages, processes
from gpu_share._control.batches import KnownBatch
from gpu_share._control.jobs import KnownJob
from gpu_share._control.pages import PageReading
from gpu_share._devices import Card
from gpu_share._history.tally import use_of
from gpu_share._ledger import Ledger
from gpu_share._ledger.folder import Entry
from gpu_share._ledger.overview import CardState, overview
from gpu_share._ledger.record import PARKED, user_name
from gpu_share._ledger.usage import Survey
from gpu_share._masking import mask
from gpu_share._os import proc
from gpu_share._page.members import Member, State

#: What `activity` can be.
ACTIVITIES = ("working", "resting", "swapped", "parked", "waiting", "stopped")

_WORDS = {State.RESTING: "resting", State.PARKED: "parked", State.WAITING: "waiting"}


@dataclass(frozen=True)
class CardShare:
    """What a job holds on a card, or would need there. Without a reservation, its cap."""

    uuid: str
    cap: int
    used: int | None
    #: What each of its processes may have, where that is less.
    process_cap: int | None = None
    #: What it takes when it works, where that is more than it holds now.
    working_cap: int | None = None
    #: What it waits to hold, while it holds less.
    wanted: int | None = None
    #: What it has moved from this card to host RAM.
    parked: int | None = None
    #: Of a job that borrows: what is always reserved for it, and what it holds beyond that.
    request: int | None = None
    borrowed: int | None = None


@dataclass(frozen=True)
class ProcessState:
    """One guarded process on one card. It has no card while it waits to start CUDA."""

    pid: int
    uuid: str | None
    activity: str
    cap: int | None
    used: int
    peak: int
    refusals: int


@dataclass(frozen=True)
class JobState:
    """`pid` is None where its number means nothing here; `peak` and `refusals`, where its page is out of reach."""

    id: str
    #: Its standing in the ledger: holding, waiting or unreserved.
    state: str
    user: str
    pid: int | None
    command: str
    since: float
    parent: str | None
    gpus: int
    cards: list[CardShare]
    label: str
    activity: str
    priority: int = 0
    #: That of its largest process, or its present use if that is more.
    peak: int | None = None
    refusals: int | None = None
    #: For how long its launches have waited for jobs of a higher priority.
    held_back_seconds: float | None = None
    #: Its cap has been cut, and it still uses more.
    pending: bool = False
    #: Another job waits for what it has borrowed, and it cannot repay that.
    overdue: bool = False
    processes: list[ProcessState] = field(default_factory=list)
    #: The folder of its reservation, if it has one that this ledger knows nothing of.
    other_ledger: str | None = None


@dataclass(frozen=True)
class BatchProgress:
    """A running batch. `jobs` are the IDs of those that run or wait for room; `waiting` counts all that are to come."""

    id: str
    label: str
    activity: str
    user: str
    pid: int | None
    source: str
    since: float
    width: int
    priority: int
    running: int
    waiting: int
    done: int
    failed: int
    seconds_left: int | None
    jobs: Sequence[str]


@dataclass(frozen=True)
class MachineState:
    """The holders and then the waiters in their order; and apart, the capped jobs that this ledger does not know."""

    ledger: str
    devices: list[CardState]
    jobs: list[JobState]
    unreserved: list[JobState]
    batches: list[BatchProgress] = field(default_factory=list)


def take(ledger: Ledger, environ: Mapping[str, str] = os.environ) -> MachineState:
    """Read the ledger, the pages and the cards."""
    cards, entries = [card for card in _devices.everything() if not card.problem], ledger.entries()
    devices, surveys = overview(cards, entries)
    known = jobs.gather(entries, pages.read_all(environ))
    reserved = [_reserved(job, job.entry, entries, surveys, cards) for job in known if job.entry]
    unreserved = [(job, job.page, _first_process(job)) for job in known if job.page and not job.entry]
    others = [
        _unreserved(job, page, first, cards, ledger)
        for job, page, first in unreserved
        if first or page.members
    ]
    others.sort(key=lambda job: job.since)
    running = batches.of_ledger(ledger, environ)
    lines = {each.state.next_job: each.state.next_line for each in running if each.uid == os.geteuid()}
    reserved = [replace(job, command=lines.get(job.id) or job.command) for job in reserved]
    return MachineState(ledger.folder.path, devices, reserved, others, list(map(_progress, running)))


def _progress(batch: KnownBatch) -> BatchProgress:
    same = {
        name: value for name, value in batch.state._asdict().items() if name in BatchProgress.__annotations__
    }
    process = batch.process
    found = BatchProgress(**same, user=user_name(batch.uid), pid=process.pid if process else None)
    return (
        replace(found, activity="suspended", seconds_left=None) if process and process.is_stopped else found
    )


def is_pending(page: PageReading, cards: Sequence[Card]) -> bool:
    """Whether the job, or one of its processes, holds more than it may now take."""
    for card in cards:
        uses = [member.held for member in page.members if member.is_on(card.uuid)]
        whole, each = _job_limit(page, card, cards), _process_cap(page, card, cards)
        if (whole and sum(uses) > whole) or (each and max(uses, default=0) > each):
            return True
    return False


def _reserved(
    job: KnownJob,
    entry: Entry,
    entries: Sequence[Entry],
    surveys: Mapping[str, Survey],
    cards: Sequence[Card],
) -> JobState:
    record = entry.record
    shares = [
        CardShare(
            uuid,
            size,
            surveys[uuid].used.get(entry.name) if uuid in surveys else None,
            each if (each := record.process_caps.get(uuid, size)) < size else None,
            working_cap=cap if (cap := max(record.cap.get(uuid, 0), record.most(uuid))) > size else None,
            request=record.request.get(uuid),
            borrowed=record.borrowed(uuid),
            wanted=max((growth.record.sizes.get(uuid, 0) for growth in job.growths), default=None),
        )
        for uuid, size in record.sizes.items()
    ]
    is_local = record.namespace == proc.namespace()
    first = proc.process(record.pid) if record.pid and is_local else None
    if first and first.started != record.born:  # the PID has passed to another process
        first = None
    if entry.stopped or (first and first.is_stopped):
        activity = "stopped"
    elif not record.held or any(not growth.record.optional for growth in job.growths):
        activity = "waiting"
    elif record.state == PARKED and record.keeps:
        activity = "swapped"
    else:
        activity = record.state if record.state in ACTIVITIES else "working"
    found = JobState(
        id=job.id,
        state="holding" if record.held else "waiting",
        user=record.user,
        pid=record.pid if is_local else None,
        command=_command(job, first, record.command),
        since=record.since,
        parent=record.parent and record.parent.removesuffix(".job"),
        gpus=record.gpus,
        cards=shares,
        label=job.label,
        activity=activity,
        priority=record.priority,
        overdue=record.overdue and _is_awaited(entry, entries),
        pending=record.cut and any((share.used or 0) > share.cap > 0 for share in shares),
    )
    return _with_page(found, job.page, cards) if job.page else found


def _is_awaited(entry: Entry, entries: Sequence[Entry]) -> bool:
    return any(entry.name in other.record.awaits for other in entries)


def _unreserved(
    job: KnownJob, page: PageReading, first: proc.Process | None, cards: Sequence[Card], ledger: Ledger
) -> JobState:
    shares = []
    for card in cards:
        here = [member for member in page.members if member.is_on(card.uuid)]
        if here or (not page.members and card.uuid in (page.limits.cards or [cards[0].uuid])):
            cap = _job_limit(page, card, cards) or _process_cap(page, card, cards) or 0
            counted = sum(map(use_of, here))
            shares.append(CardShare(card.uuid, cap, counted if cap else max(counted, _measured(job, card))))
    activities = {_activity(member) for member in page.members} or {"working"}
    reserved_in = os.path.dirname(page.limits.about.record)
    is_elsewhere = reserved_in and os.path.realpath(reserved_in) != os.path.realpath(ledger.folder.path)
    found = JobState(
        id=job.id,
        state="unreserved",
        other_ledger=reserved_in if is_elsewhere else None,
        user=user_name(page.uid),
        pid=first.pid if first else None,
        command=_command(job, first, page.limits.about.program),
        since=first.since if first else 0,
        parent=None,
        gpus=len(shares),
        cards=shares,
        label=job.label,
        activity="stopped" if first and first.is_stopped else min(activities, key=ACTIVITIES.index),
        priority=page.limits.precedence.priority if page.limits.precedence else 0,
    )
    return _with_page(found, page, cards)


def _measured(job: KnownJob, card: Card) -> int:
    """Without a cap, the guard is absent or counts only the program's allocations."""
    listed = _devices.process_memory(card) or {}
    return sum(listed.get(pid, 0) for pid in processes.membership(job).tree().members)


def _command(job: KnownJob, first: proc.Process | None, program: str) -> str:
    """Only a job's owner is shown its arguments, which come from its process: no shared file holds them.

    `program` is masked because 0.1.0 stored the whole command in its place.
    """
    if not first or job.uid != os.geteuid():
        return mask(program)
    return processes.batch_line(job) or processes.command(first.pid, program) or mask(program)


def _with_page(job: JobState, page: PageReading, cards: Sequence[Card]) -> JobState:
    def share(known: CardShare) -> CardShare:
        return replace(
            known, parked=sum(member.parked for member in page.members if member.is_on(known.uuid))
        )

    def process(member: Member) -> ProcessState:
        uuid = next((card.uuid for card in cards if member.is_on(card.uuid)), None)
        return ProcessState(
            member.pid, uuid, _activity(member), member.cap, use_of(member), member.peak, member.refusals
        )

    shares = list(map(share, job.cards))
    return replace(
        job,
        cards=shares,
        peak=max([page.totals.peak, *(each.used or 0 for each in shares)]),
        refusals=page.totals.refusals,
        held_back_seconds=round(page.totals.held_back_seconds, 3),
        pending=is_pending(page, cards),
        processes=list(map(process, page.members)),
    )


def _activity(member: Member) -> str:
    if member.state == State.PARKED and member.swaps:
        return "swapped"
    return next((word for state, word in _WORDS.items() if member.state == state), "working")


def _job_limit(page: PageReading, card: Card, cards: Sequence[Card]) -> int | None:
    bound = page.limits.job_limit
    found = _caps.lowest([bound], cards.index(card), card) if bound else None
    return found[0] if found else None


def _process_cap(page: PageReading, card: Card, cards: Sequence[Card]) -> int | None:
    """The highest that the guard gives a process. With none on the card, what the general rules would."""
    caps = [member.cap for member in page.members if member.is_on(card.uuid)]
    general = _caps.lowest(page.limits.bounds(()), cards.index(card), card)
    if general and not (caps and any(rule.program for rule in page.limits.rules)):
        return general[0]  # a member's own figure follows a change only at its next call
    return max(filter(None, caps), default=None)


def _first_process(job: KnownJob) -> proc.Process | None:
    """The job's first process, or else the oldest that it has left."""
    signs = processes.membership(job)
    if signs.root and proc.is_running(signs.root):
        return proc.process(proc.pid_of(signs.root))
    return min(signs.tree().members.values(), key=lambda each: (each.started, each.pid), default=None)
