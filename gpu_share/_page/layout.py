"""The layout of a control page's `members` file: a header, a slot for each process and card, and the programs.

This is the only description of it. Python takes its offsets from here, and `tools/write_layout.py` makes the
guard's `core/layout.h` from it. Sizes are bytes unless a field's name says otherwise.
"""

from __future__ import annotations

import struct

#: Change the number whenever a field moves, so that the guard of another version refuses the file.
MAGIC = b"gpushr6\n"
#: A lock on byte N of the file says that slot N has an owner.
SLOTS = 2047
NOTES, NOTE_SIZE = 2, 896
PROGRAMS, LINEAGE_SIZE = 64, 232
CACHE_LINE = 64
#: What a slot's `state` holds.
WORKING, RESTING, PARKED, WAITING = 1, 2, 3, 4
#: What a slot's `repay` holds: other jobs wait, or processes of the same job do.
FOR_OTHERS, FOR_SIBLINGS = 1, 2


class CStructure:
    """A C structure that fills whole cache lines. Each field is a name, a `struct` format and a description."""

    def __init__(self, *fields: tuple[str, str, str]) -> None:
        self.fields = fields
        self.offsets: dict[str, int] = {}
        self._formats = {name: code for name, code, _ in fields}
        self.size = 0
        for name, code, _ in fields:
            size = struct.calcsize(code)
            self.size += -self.size % min(size, 8)
            self.offsets[name] = self.size
            self.size += size
        self.size += -self.size % CACHE_LINE

    def view(self, *names: str) -> struct.Struct:
        """Packs and unpacks a whole record as these fields, which must be named in the record's order."""
        text, end = "=", 0
        for name in names:
            text += f"{self.offsets[name] - end}x{self._formats[name]}"
            end = struct.calcsize(text)
        return struct.Struct(f"{text}{self.size - end}x")


HEADER = CStructure(
    ("magic", "8s", "Says which layout the file has."),
    ("generation", "Q", "Counts the changes of the limits."),
    ("refusals", "Q", "How often a limit has refused one of the job's processes."),
    ("slots_in_use", "I", "No slot from this one on has ever been used."),
    ("bell", "I", "A futex that tells everyone to look at the page again."),
    ("past_peak", "q", "The highest `peak` of the processes whose slots have been taken again."),
    ("past_needed", "q", "The same for `needed`."),
    ("waits", "Q", "How often a member has had to wait for room."),
    ("wakes", "Q", "How often a parked member has been restored."),
    ("waited", "q", "Nanoseconds spent waiting for room."),
    ("parked", "q", "Nanoseconds spent parked."),
    ("trims", "Q", "Counts the requests to give caches back."),
    ("managed", "I", "Above 0 once the reservation may be less than the job was admitted with."),
    ("notes", "I", "Counts the lines that have been put in `note`."),
    ("notes_said", "I", "How many of those a member has written to its stderr."),
    ("context", "Q", "What the last new context took, and on which card; see job_note_context."),
    (
        "release_until",
        "q",
        "Until this time, in nanoseconds since 1970, `gpu-share release` waits for the job.",
    ),
    ("yielded", "q", "Nanoseconds for which a launch of the job was held back for a higher priority."),
    ("yielded_until", "q", "Up to when that has been counted, on the monotonic clock."),
    ("period_began", "q", "When the floor's present period began, on the same clock; see core/precedence.c."),
    ("yielded_before", "q", "What `yielded` was then."),
    ("note", f"{NOTES * NOTE_SIZE}s", "A ring of lines for the job's stderr."),
    (
        "objection",
        f"{NOTE_SIZE}s",
        "Written by the supervisor: why the job cannot leave the card, for `release`.",
    ),
    ("programs_in_use", "I", "How many entries for programs have been taken. It may pass PROGRAMS."),
    ("refused_size", "q", "Of the last refusal: what was asked for, or 0 if that is not known."),
    ("refused_held", "q", "What the refused process held then."),
    ("refused_others", "q", "What other processes held under the same limit."),
    ("refused_limit", "q", "That limit."),
    ("full_size", "q", "What the card last had no room for: -1 if that is not known, 0 if it has had room."),
    ("full_free", "q", "What the card had free then, or -1 if that is not known."),
    ("full_refusals", "Q", "What `refusals` was then, which tells whether a limit has refused since."),
)

# A process may end before the supervisor has seen it. Its figures are added here when its slot is taken again.
PROGRAM = CStructure(
    ("needed", "q", "The most that one of its processes needed."),
    ("cap", "q", "The highest cap of any of them."),
    ("refusals", "q", "The most refusals that one of them met."),
    ("lineage", f"{LINEAGE_SIZE}s", "Its override key and its ancestors', with commas between them."),
)

# What every allocation reads is in the first cache line.
SLOT = CStructure(
    ("held", "q", "What the process holds on the card, and what it is about to allocate."),
    ("held_back", "q", "What it is not shown as free, because libraries will need it later."),
    ("peak", "q", "The most that it has held."),
    ("cap", "q", "Its cap, or -1 if it has none."),
    ("card", "16s", "The card's UUID."),
    ("pid", "i", "The process, as it knows itself."),
    ("state", "i", "WORKING, RESTING, PARKED or WAITING."),
    ("refusals", "I", "How often a limit has refused it."),
    ("excused_mebibytes", "I", "How far code or a lowered limit has put it past one; all ones if unknown."),
    ("needed", "q", "Its peak without what its allocators only cached; 0 where they do not tell."),
    ("idle_since", "q", "When it last called the driver, in nanoseconds since 1970; 0 unless it is idle."),
    ("parked", "q", "What it has moved to host RAM. That still counts in `held`, towards its job's limit."),
    ("claim", "q", "What it needs to have reserved: its cap, what it holds since it rested, or nothing."),
    ("bound", "q", "The lowest limit of this job and those around it, which bounds the sum of all claims."),
    ("hindrance", "h", "Above 0 while something keeps it from being parked; see core/hindrance.h."),
    ("foreign", "b", "Above 0 if its reservation belongs to another page."),
    ("unified", "b", "Above 0 if it has unified memory, so that what the card cannot hold goes to host RAM."),
    ("host_mebibytes", "I", "Its HOST_MEMORY_LIMIT, or 0."),
    ("request", "i", "Counts its requests to have its cap reserved."),
    ("answer", "i", "Written by the supervisor: `request` to grant that, or its negative to refuse it."),
    ("order", "i", "Written by the supervisor: counts the orders to park."),
    ("trims", "I", "The last request to give caches back that it has served."),
    ("program", "i", "The entry of its program, counted from 1; 0 if there was none left."),
    (
        "base",
        "q",
        "What it may hold without borrowing: its request, -1 for its whole job's, 0 for its cap.",
    ),
    ("wanted", "q", "What it asks to have reserved, if it has a `base`. Any other process asks for its cap."),
    ("has_base", "b", "Above 0 while its request is reserved for it, as it is unless it rests."),
    ("has_trimmed", "b", "Above 0 if it has given its caches back since it last borrowed."),
    (
        "repay",
        "b",
        "Written by the supervisor: FOR_OTHERS or FOR_SIBLINGS while somebody waits for its room.",
    ),
    ("releases", "b", "Above 0 while it is to leave the card even if nobody waits; see core/release.h."),
    ("swaps", "b", "Above 0 if it leaves the card by a swap, so that its context stays."),
    ("is_queued", "b", "Set by the supervisor once there was no room for what it `wanted`."),
    (
        "advanced",
        "i",
        "Written by the supervisor: the sum of `request` and `order` for which `advance` holds.",
    ),
    ("advance", "q", "Written by the supervisor: what it may hold while its request waits for the rest."),
    ("movable", "q", "What a swap would take off the card. It is kept true while the process is idle."),
    ("pinned", "q", "The host RAM that it has pinned for swaps."),
    ("may_pin", "q", "Written by the supervisor: it may pin more for as long as `pinned` is below this."),
)
