"""Adds up a job's use from its control page and from NVML, one look at a time."""

import mmap
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gpu_share import _env, _process
from gpu_share._history import commands
from gpu_share._history.record import storable
from gpu_share._masking import mask
from gpu_share._os import proc
from gpu_share._page import members, programs
from gpu_share._page.members import Member, State, Totals
from gpu_share._page.programs import ProgramUse

_MOST_STEPS = 64

#: A card's UUID and a process ID.
_Key = tuple[str, int]


class _Seen:
    """One process on one card. Until its allocators tell, its peak stands in for `needed`, which may so fall."""

    def __init__(self, pid: int) -> None:
        self.name = mask(
            _process.program_name(proc.command(pid))
        )  # a server may put its whole command line there
        #: An override holds for a program and for all that it starts.
        self.lineage = _process.lineage(self.name, proc.variable(pid, _env.PROGRAMS))
        self.needed = 0


class Tally:
    """The page knows each process's own figures. Which of them ran at the same time is known only by looking."""

    def __init__(self) -> None:
        #: Whether the job has members, and all of them rest or are parked.
        self.is_idle = False
        #: Refusals that two looks have seen. The guard takes one back when the allocator's retry succeeds.
        self.lasting_refusals = 0
        self._totals = Totals(0, 0, 0, 0, 0, 0, 0)
        self._slots: list[Member] = []
        self._living: dict[_Key, _Seen] = {}
        self._neediest: dict[_Key, _Seen] = {}
        self._programs: list[ProgramUse] = []
        #: What the looks have shown of each program, by its lineage. It counts only where no guard holds a cap.
        self._shown: dict[tuple[str, ...], int] = {}
        #: The page knows only override keys.
        self._names: dict[str, str] = {}
        self._cards: dict[str, None] = {}
        self._peak = self._largest_shown = self._host_peak = 0
        self._saw_several = False

    def look(
        self,
        page: int | None,
        uses: Mapping[str, Mapping[int, int]] | None = None,
        others: Collection[int] = (),
    ) -> None:
        """`page` is the descriptor of its members. `uses` are by card, and `others` are members off the cards."""
        shown = {(card, pid): use for card, each in (uses or {}).items() for pid, use in each.items()}
        self._cards.update({card: None for card, _ in shown})
        if page is not None:
            earlier = self._totals.refusals
            self._slots, self._totals = members.read(page), members.totals(page)
            self._programs = programs.read(page, len(self._slots)) if self._slots else []
            self.lasting_refusals = min(earlier, self._totals.refusals)
        slots = {(_uuid(slot), slot.pid): slot for slot in self._slots}
        present = [key for key, slot in slots.items() if slot.held]
        present += [] if self.highest_cap else [key for key in shown if key not in present]
        pids = {*others, *(pid for _, pid in present)}
        processes = {pid: found for pid in pids if (found := proc.process(pid))}
        self._follow([key for key in present if key[1] in processes], slots, shown)
        alive = {key: slots[key] for key in self._living if key in slots}
        held = _fullest((key, use_of(slot)) for key, slot in alive.items())
        self._peak = max(self._peak, held, _fullest(shown.items()))
        self._largest_shown = max([self._largest_shown, *shown.values()])
        self.note_host(sum(int(each.footprint[1]) for each in processes.values()) * mmap.PAGESIZE)
        self.is_idle = bool(alive) and all(
            slot.state in (State.RESTING, State.PARKED) for slot in alive.values()
        )

    def _follow(self, living: list[_Key], slots: Mapping[_Key, Member], shown: Mapping[_Key, int]) -> None:
        earlier = self._living
        self._living = {key: earlier.get(key) or _Seen(key[1]) for key in living}
        for key, seen in (earlier | self._living).items():
            if (slot := slots.get(key)) and slot.cap:
                seen.needed = slot.needed or slot.peak
            else:  # without a cap, the guard counts neither the context nor pools
                seen.needed = max(seen.needed, shown.get(key, 0), slot.peak if slot else 0)
            if (lineage := tuple(seen.lineage)) in self._shown or len(self._shown) < _MOST_STEPS:
                self._shown[lineage] = max(self._shown.get(lineage, 0), seen.needed)
                self._names[_process.override_key(seen.name)] = seen.name
        # Those of the last look ran together too, and have their final figures only now.
        self._neediest = max(self._neediest, earlier, self._living, key=_needed)
        self._saw_several |= len({pid for _, pid in living}) > 1

    @property
    def highest_cap(self) -> int | None:
        """Of all the processes that have used a GPU."""
        return (
            max([0, *(slot.cap or 0 for slot in self._slots), *(use.cap for use in self._programs)]) or None
        )

    @property
    def uncapped_programs(self) -> list[list[str]]:
        """The lineage of each program that has had the guard but no cap, however briefly it ran."""
        return [use.lineage for use in self._programs if not use.cap]

    def has_changed(self, page: int) -> bool:
        """Whether any member's slot differs from the last look."""
        return members.read(page) != self._slots

    def note_host(self, size: int) -> None:
        self._host_peak = max(self._host_peak, size)

    def news(self) -> dict[str, Any]:
        """Fields of a `JobRecord`."""
        totals = self._totals
        # A process takes the first free slot, so a second was used only while the first was in use too.
        unseen = [] if self._saw_several else [((_uuid(s), 0), s.needed or s.peak) for s in self._slots]
        process_needed, uses = totals.needed or self._largest_shown, self._programs
        if not (self.highest_cap and uses):
            uses = [*uses, *(ProgramUse([*keys], needed, 0, 0) for keys, needed in self._shown.items())]
        if not self.highest_cap:
            process_needed = max(process_needed, self._largest_shown)
        return {
            "cards": list(self._cards or dict.fromkeys(map(_uuid, self._slots))),
            "process_cap": max((slot.cap or 0 for slot in self._slots), default=0) or None,
            "peak": max(self._peak, totals.peak) or None,
            "needed": max(_needed(self._neediest), process_needed, _fullest(unseen)) or None,
            "process_needed": process_needed or None,
            "host_peak": self._host_peak or None,
            "steps": _highest((key, use) for use in uses for key in use.lineage),
            "users": _highest((self._name(use), use) for use in uses),
            "refusals": totals.refusals,
            "waits": totals.waits,
            "wakes": totals.wakes,
            "waited": totals.waited_seconds,
            "parked": totals.parked_seconds,
            "held_back": totals.held_back_seconds,
        }

    def _name(self, use: ProgramUse) -> str:
        """A Python without a script, such as a worker of `multiprocessing`, goes by the program that started it."""
        if not use.lineage or commands.is_generic(use.lineage[0]):
            return commands.UNNAMED
        return storable(self._names.get(use.lineage[0], use.lineage[0].lower()))


def use_of(slot: Member) -> int:
    """What it has on the card. During a call `held` includes what it asks for, which it may never get."""
    return max(0, min(slot.held, slot.peak) - slot.parked)


def _highest(uses: Iterable[tuple[str, ProgramUse]]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for name, (_, *figures) in uses:
        found[name] = list(map(max, figures, found.get(name, figures)))
    return found


def _needed(together: Mapping[_Key, _Seen]) -> int:
    return _fullest((key, seen.needed) for key, seen in together.items())


def _uuid(slot: Member) -> str:
    digits = slot.card.hex()
    return "-".join(("GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def _fullest(sizes: Iterable[tuple[_Key, int]]) -> int:
    sums: Counter[str] = Counter()
    for (card, _), size in sizes:
        sums[card] += size
    return max(sums.values(), default=0)
