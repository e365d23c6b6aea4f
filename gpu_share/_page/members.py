"""The file of a page's members, as core/page.h lays it out. Each guarded process has a slot for each card."""

import os
import struct
from typing import NamedTuple

MAGIC = b"gpushr1\n"
GENERATION, REFUSALS = 8, 16  # offsets in the header

_HEADER = struct.Struct("=24xI36x")  # the slots in use
_SLOT = struct.Struct("=q8xqq16siiQ")
_COUNTER = struct.Struct("=Q")
_SLOTS = 2047


class Member(NamedTuple):
    """One process on one card, in bytes. It stays on the page after its end, until another takes the slot."""

    held: int
    peak: int
    cap: int | None
    card: bytes
    pid: int
    state: int
    refusals: int

    def is_on(self, uuid: str) -> bool:
        return self.card.hex() == uuid[4:].replace("-", "")


def empty() -> bytes:
    """Written out whole, since a write to a mapped hole on a full disk is a crash."""
    return MAGIC.ljust(_HEADER.size + _SLOTS * _SLOT.size, b"\0")


def counter(descriptor: int, offset: int) -> int:
    """A figure of the header."""
    return int(_COUNTER.unpack(os.pread(descriptor, _COUNTER.size, offset).ljust(_COUNTER.size, b"\0"))[0])


def advance(descriptor: int, offset: int) -> None:
    """Two at once may count as one: readers ask only whether the figure has changed."""
    os.pwrite(descriptor, _COUNTER.pack(counter(descriptor, offset) + 1), offset)


def read(descriptor: int) -> list[Member]:
    """Every slot that has been used."""
    (count,) = _HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
    data = os.pread(descriptor, min(count, _SLOTS) * _SLOT.size, _HEADER.size)
    rows = _SLOT.iter_unpack(data[: len(data) - len(data) % _SLOT.size])
    return [Member(held, peak, None if cap < 0 else cap, *rest) for held, peak, cap, *rest in rows]
