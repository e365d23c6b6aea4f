"""Reading and writing the file of a page's members. layout.py says what each field means."""

from __future__ import annotations

import os
import struct
from enum import IntEnum
from typing import NamedTuple

from gpu_share._page import layout
from gpu_share._page.layout import HEADER, SLOT

SLOTS, HEADER_SIZE, NOTE_SIZE = layout.SLOTS, HEADER.size, layout.NOTE_SIZE
GENERATION, REFUSALS, BELL, WAITS, WAITED, TRIMS, MANAGED, NOTES = (
    HEADER.offsets[name]
    for name in ("generation", "refusals", "bell", "waits", "waited", "trims", "managed", "notes")
)
NOTE_PLACES = tuple(HEADER.offsets["note"] + index * NOTE_SIZE for index in range(layout.NOTES))
IS_QUEUED = SLOT.offsets["is_queued"]
ANSWER, ORDER, REPAY = (SLOT.offsets[name] for name in ("answer", "order", "repay"))
ADVANCED, ADVANCE, MAY_PIN = (SLOT.offsets[name] for name in ("advanced", "advance", "may_pin"))
RELEASE_UNTIL, OBJECTION = HEADER.offsets["release_until"], HEADER.offsets["objection"]
#: The `hindrance` of a member whose IDLE does not let it leave the card.
NOT_WANTED = 1


class State(IntEnum):
    """What a member is doing."""

    WORKING, RESTING, PARKED, WAITING = layout.WORKING, layout.RESTING, layout.PARKED, layout.WAITING


class Member(NamedTuple):
    """One process on one card. It stays on the page after its end, until another process takes the slot."""

    held: int
    peak: int
    cap: int | None
    card: bytes
    pid: int
    state: int
    refusals: int
    excused_mebibytes: int = 0
    needed: int = 0
    idle_since: int = 0
    parked: int = 0
    claim: int = 0
    bound: int = 1 << 60
    hindrance: int = 0
    foreign: int = 0
    unified: int = 0
    host_mebibytes: int = 0
    request: int = 0
    answer: int = 0
    order: int = 0
    base: int = 0
    wanted: int = 0
    has_base: int = 0
    has_trimmed: int = 0
    repay: int = 0
    releases: int = 0
    swaps: int = 0
    advanced: int = 0
    advance: int = 0
    movable: int = 0
    pinned: int = 0
    may_pin: int = 0

    @property
    def excused(self) -> int:
        """The bytes by which it may pass its cap and its job's limit, because of loaded code or a lowered limit."""
        return self.excused_mebibytes << 20

    def is_on(self, uuid: str) -> bool:
        return self.card.hex() == uuid[4:].replace("-", "")


class Totals(NamedTuple):
    """A job's figures so far, its ended members' included. `peak` and `needed` are its largest process's."""

    refusals: int
    peak: int
    needed: int
    waits: int
    wakes: int
    waited_seconds: float
    parked_seconds: float
    held_back_seconds: float = 0


class RefusalSizes(NamedTuple):
    """A refusal, in bytes. `others` is what the job's other processes held, if they share the limit that refused."""

    #: 0 if it is not known.
    asked: int
    held: int
    others: int
    limit: int


_REFUSAL, _REFUSAL_OFFSET = struct.Struct("=4q"), HEADER.offsets["refused_size"]
_FULL_CARD = HEADER.view("refusals", "full_size", "full_free", "full_refusals")
_SLOT = SLOT.view(*Member._fields)
_HEADER = HEADER.view(
    "refusals", "slots_in_use", "past_peak", "past_needed", "waits", "wakes", "waited", "parked", "yielded"
)
_COUNTER = struct.Struct("=Q")


def empty() -> bytes:
    """Written out whole, since a write to a mapped hole on a full disk is a crash."""
    return layout.MAGIC.ljust(slot_offset(SLOTS) + layout.PROGRAMS * layout.PROGRAM.size, b"\0")


def slot_offset(index: int) -> int:
    return HEADER_SIZE + index * _SLOT.size


def counter(descriptor: int, offset: int) -> int:
    """A figure of the header."""
    return int(_COUNTER.unpack(os.pread(descriptor, _COUNTER.size, offset).ljust(_COUNTER.size, b"\0"))[0])


def put_counter(descriptor: int, offset: int, value: int) -> None:
    os.pwrite(descriptor, _COUNTER.pack(value), offset)


def put_text(descriptor: int, offset: int, text: str) -> None:
    os.pwrite(descriptor, text.encode(errors="replace")[: NOTE_SIZE - 1] + b"\0", offset)


def advance(descriptor: int, offset: int) -> None:
    """Two at once may count as one: readers ask only whether the figure has changed."""
    put_counter(descriptor, offset, counter(descriptor, offset) + 1)


def last_refusal(descriptor: int) -> RefusalSizes:
    data = os.pread(descriptor, _REFUSAL.size, _REFUSAL_OFFSET)
    return RefusalSizes(*_REFUSAL.unpack(data.ljust(_REFUSAL.size, b"\0")))


def full_card(descriptor: int) -> tuple[int, int] | None:
    """What was asked for and what was free, each -1 if unknown, if the job's last shortage was the card's."""
    data = os.pread(descriptor, _FULL_CARD.size, 0).ljust(_FULL_CARD.size, b"\0")
    refusals, asked, free, refusals_then = _FULL_CARD.unpack(data)
    return (asked, free) if asked and refusals <= refusals_then else None


def put_refusal(descriptor: int, sizes: RefusalSizes) -> None:
    os.pwrite(descriptor, _REFUSAL.pack(*sizes), _REFUSAL_OFFSET)
    advance(descriptor, REFUSALS)


def read(descriptor: int) -> list[Member]:
    """Every slot that has been used."""
    count = _header(descriptor)[1]
    data = os.pread(descriptor, min(count, SLOTS) * _SLOT.size, HEADER_SIZE)
    rows = _SLOT.iter_unpack(data[: len(data) - len(data) % _SLOT.size])
    return [Member(held, peak, None if cap < 0 else cap, *rest) for held, peak, cap, *rest in rows]


def totals(descriptor: int) -> Totals:
    members = read(descriptor)
    refusals, _, peak, needed, waits, wakes, waited, parked, yielded = _header(descriptor)
    peak = max([peak, *(member.peak for member in members)])
    needed = max([needed, *(member.needed or member.peak for member in members)])
    return Totals(refusals, peak, needed, waits, wakes, waited / 1e9, parked / 1e9, yielded / 1e9)


def _header(descriptor: int) -> tuple[int, ...]:
    return _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
