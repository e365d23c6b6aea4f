"""The most that a job could be given."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpu_share import _devices, _ledger
from gpu_share._devices import Card
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import usage
from gpu_share._ledger.folder import Entry
from gpu_share._ledger.space import Space
from gpu_share._os.mps import SERVER_MEMORY
from gpu_share._sizes import MIB

# Processes outside the ledger vary a little, and a job that asked for all the rest would then wait for them.
_LEEWAY = 64 * MIB


class MostRoom(NamedTuple):
    """Bytes on one card, or in the reservation around us."""

    #: Once every reservation has ended. More would mean a wait for processes outside the ledger.
    size: int
    total: int
    #: Without a wait for other people's jobs.
    now: int = 0


def most(spec: JobSpec, own: Collection[str] = ()) -> MostRoom | None:
    """On the best card for the job; None if no card tells. The reservations named in `own` count as free.

    Under `--mps` this leaves room to start a server. One that runs now may have ended when the job starts.
    """
    ledger = _ledger.Ledger(spec.settings.state_dir, spec.environ)
    entries, around = ledger.entries(), ledger.enclosing()
    rooms = []
    for card in _devices.allowed(spec.environ):
        if not card.total or spec.only.objection(card):
            continue
        if around:
            rooms.append(MostRoom(around.get(card.uuid, 0), card.total, around.get(card.uuid, 0)))
            continue
        space = _steady_space(ledger, card, entries)
        ours = sum(entry.record.sizes.get(card.uuid, 0) for entry in entries if entry.name in own)
        size = space.total - space.outside
        now = min(size, space.room + ours) - (_LEEWAY if space.outside else 0)
        server = SERVER_MEMORY if spec.settings.mps else 0
        rooms.append(MostRoom(max(0, size - server), space.total, now - server))
    if not rooms:
        return None
    # A job on several cards has the same cap on each.
    at = min(spec.gpus, len(rooms))
    return sorted(rooms)[-at]._replace(now=sorted(room.now for room in rooms)[-at])


def _steady_space(ledger: _ledger.Ledger, card: Card, entries: Sequence[Entry]) -> Space:
    """Measure the card. If it seems to hold memory outside the ledger, use the median of three measurements.

    A job that starts or ends during a measurement can be mistaken for a program outside the ledger. A waiting job
    soon measures again, but a cap is chosen only once, so one wrong measurement would leave it too small.
    """
    first = usage.survey(card, entries).space
    if not first.outside:
        return first
    later = (usage.survey(card, ledger.entries()).space for _ in range(2))
    return sorted([first, *later], key=lambda space: space.outside)[1]
