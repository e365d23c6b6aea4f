"""The file of a page's members, as core/page.h lays it out. Each guarded process has a slot for each card."""

import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

MAGIC = b"gpushr1\n"
# Offsets in the header.
GENERATION, REFUSALS, BELL, WAITS, WAITED, TRIMS, MANAGED, NOTES = 8, 16, 28, 48, 64, 80, 88, 92
NOTE_PLACES, NOTE_SIZE = (128, 576), 448
HEADER_SIZE = 1024
# Offsets in a slot of what the steward writes.
ANSWER, ORDER = 116, 120
#: A lock on byte N says that slot N has an owner. The steward's is on the byte after those.
SLOTS = 2047

_HEADER = struct.Struct("=16xQI4xqqQQqq")
_SLOT = struct.Struct("=q8xqq16siiQqqqqqhhIiii4x")
_COUNTER = struct.Struct("=Q")


class State(IntEnum):
    """What a member is doing."""

    WORKING, RESTING, PARKED, WAITING = 1, 2, 3, 4


class Member(NamedTuple):
    """One process on one card, in bytes. It stays on the page after its end, until another takes the slot."""

    held: int
    peak: int
    cap: int | None
    card: bytes
    pid: int
    state: int
    refusals: int
    #: Its peak without what its allocators only cached; 0 where they do not tell.
    needed: int = 0
    #: When it last called the driver, in nanoseconds since 1970; 0 unless it has been idle since.
    idle_since: int = 0
    #: What it has moved to host RAM. That still counts in `held`, towards its job's limit.
    parked: int = 0
    #: What it needs to have reserved: its cap, what it holds since it rested, or nothing.
    claim: int = 0
    #: The lowest limit of this job and those around it, which bounds the sum of all claims.
    bound: int = 1 << 60
    #: Above 0 while something keeps it from being parked.
    hindrance: int = 0
    #: Above 0 if it answers to the steward of another page.
    foreign: int = 0
    #: Its HOST_MEMORY_LIMIT, or 0.
    host_mebibytes: int = 0
    #: It counts its requests for its cap. The steward repeats the number to grant one, and negates it to refuse.
    request: int = 0
    answer: int = 0
    #: The steward counts its orders to park.
    order: int = 0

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


def empty() -> bytes:
    """Written out whole, since a write to a mapped hole on a full disk is a crash."""
    return MAGIC.ljust(slot_offset(SLOTS), b"\0")


def slot_offset(index: int) -> int:
    return HEADER_SIZE + index * _SLOT.size


def counter(descriptor: int, offset: int) -> int:
    """A figure of the header."""
    return int(_COUNTER.unpack(os.pread(descriptor, _COUNTER.size, offset).ljust(_COUNTER.size, b"\0"))[0])


def advance(descriptor: int, offset: int) -> None:
    """Two at once may count as one: readers ask only whether the figure has changed."""
    os.pwrite(descriptor, _COUNTER.pack(counter(descriptor, offset) + 1), offset)


def read(descriptor: int) -> list[Member]:
    """Every slot that has been used."""
    count = _header(descriptor)[1]
    data = os.pread(descriptor, min(count, SLOTS) * _SLOT.size, HEADER_SIZE)
    rows = _SLOT.iter_unpack(data[: len(data) - len(data) % _SLOT.size])
    return [Member(held, peak, None if cap < 0 else cap, *rest) for held, peak, cap, *rest in rows]


def totals(descriptor: int) -> Totals:
    members = read(descriptor)
    refusals, _, peak, needed, waits, wakes, waited, parked = _header(descriptor)
    peak = max([peak, *(member.peak for member in members)])
    needed = max([needed, *(member.needed or member.peak for member in members)])
    return Totals(refusals, peak, needed, waits, wakes, waited / 1e9, parked / 1e9)


def _header(descriptor: int) -> Sequence[int]:
    return _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
