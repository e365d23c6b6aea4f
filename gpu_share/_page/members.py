"""The file of a page's members, as core/page.h lays it out. Each guarded process has a slot for each card."""

import os
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

MAGIC = b"gpushr1\n"
# Offsets in the header.
GENERATION, REFUSALS, BELL, TRIMS, NOTE = 8, 16, 28, 80, 512
HEADER_SIZE = 1024

_HEADER = struct.Struct("=16xQI4xqqQQqq")
_SLOT = struct.Struct("=q8xqq16siiQqqqii32x")
_COUNTER = struct.Struct("=Q")
_SLOTS = 2047


class State(IntEnum):
    """What a member is doing. The guard sets it, except that the steward ends a wait."""

    WORKING, RESTING, PARKED, WAITING, REFUSED = 1, 2, 3, 4, 5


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
    #: What it has moved to host RAM.
    parked: int = 0
    #: Above 0 while something keeps it from being parked.
    hindrance: int = 0
    #: Above 0 if it answers to the steward of another page.
    foreign: int = 0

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
    return MAGIC.ljust(slot_offset(_SLOTS), b"\0")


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
    data = os.pread(descriptor, min(count, _SLOTS) * _SLOT.size, HEADER_SIZE)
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
