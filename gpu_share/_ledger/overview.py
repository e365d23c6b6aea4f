"""The ledger and the cards at one moment, for the commands that report."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_share import _devices
from gpu_share._devices import Card
from gpu_share._ledger import usage
from gpu_share._ledger.folder import Entry
from gpu_share._os import proc


@dataclass(frozen=True)
class CardState:
    """A card's memory in bytes. `room` is what a new job could be promised."""

    uuid: str
    name: str
    total: int | None
    used: int | None
    reserved: int
    outside: int | None
    room: int | None


@dataclass(frozen=True)
class Share:
    """What a job holds on a card, or would need there."""

    uuid: str
    cap: int
    used: int | None
    #: What each of its processes may have, where that is less.
    process_cap: int | None


@dataclass(frozen=True)
class JobState:
    """A job that holds or waits. `pid` is None where its number means nothing in this PID namespace."""

    id: str
    state: str
    user: str
    pid: int | None
    command: str
    since: float
    parent: str | None
    gpus: int
    cards: list[Share]


def overview(cards: Sequence[Card], entries: Sequence[Entry]) -> tuple[list[CardState], list[JobState]]:
    """The state of each card; and the holders, then the waiters in their order."""
    surveys = {card.uuid: usage.survey(card, entries) for card in cards}
    jobs = [_job(entry, surveys) for entry in sorted(entries, key=lambda entry: not entry.record.held)]
    return [_card(card, surveys[card.uuid], entries) for card in cards], jobs


def _card(card: Card, survey: usage.Survey, entries: Sequence[Entry]) -> CardState:
    memory = _devices.memory(card)
    here = [entry.record for entry in entries if entry.name in survey.used]
    return CardState(
        card.uuid,
        card.name,
        card.total,
        used=memory.used if memory else None,
        reserved=sum(job.sizes[card.uuid] for job in here if job.parent not in survey.used),
        outside=survey.space.outside if memory else None,
        room=survey.space.room if card.total else None,
    )


def _job(entry: Entry, surveys: dict[str, usage.Survey]) -> JobState:
    job = entry.record
    uses = {uuid: survey.used.get(entry.name) for uuid, survey in surveys.items()}
    return JobState(
        id=entry.name.removesuffix(".job"),
        state="holding" if job.held else "waiting",
        user=job.user,
        pid=job.pid if job.namespace == proc.namespace() else None,
        command=job.command,
        since=job.since,
        parent=job.parent and job.parent.removesuffix(".job"),
        gpus=job.gpus,
        cards=[
            Share(uuid, size, uses.get(uuid), job.process_caps.get(uuid)) for uuid, size in job.sizes.items()
        ],
    )
