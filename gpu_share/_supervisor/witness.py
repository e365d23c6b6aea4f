"""The witness compares what NVML shows with what a job was given, since a process can get round the guard."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_share import _caps, _devices, _env, _membership, _process
from gpu_share._devices import NVIDIA, Card
from gpu_share._devices.sampling import Sample
from gpu_share._os import proc
from gpu_share._page import Page, folder, limits
from gpu_share._page.members import Member
from gpu_share._sizes import MIB, mib
from gpu_share._supervisor import causes, commands
from gpu_share._supervisor.description import JobDescription
from gpu_share._supervisor.patience import Patience

#: Bytes by card and then by process.
Uses = Mapping[Card, Mapping[int, int]]

# What a process may hold beyond its cap without being stopped. The driver takes a little memory for things such as
# events, which the guard cannot size. Without the guard, what the libraries take is only an estimate.
_GUARDED_SLACK, _UNGUARDED_SLACK = 64 * MIB, _caps.LIBRARIES
_UNCAPPED = 1 << 62
# In place of a process ID: all the job's processes together.
_WHOLE_JOB = 0


class Escape(NamedTuple):
    """One line for the job's stderr."""

    message: str
    stops_the_job: bool = False


class _Sighting(NamedTuple):
    """What one look has found wrong with a process on a card."""

    message: str
    #: Whether it stops the job if it lasts.
    is_grave: bool
    #: The guard undoes a context that proves too large, so an excess is reported only once two looks have seen it.
    is_excess: bool = False


class Witness:
    """Looks at one job again and again, and reports each escape once."""

    def __init__(self, page: Page, job: JobDescription) -> None:
        self._page, self._job = page, job
        self._reported: set[tuple[Card, int]] = set()
        #: The override keys of the programs that have been found without a cap.
        self._uncapped: set[str] = set()
        self._sightings: dict[tuple[Card, int], _Sighting] = {}
        self._patience = Patience[tuple[Card, int]]()
        # The highest cap that each process has had. Memory that it took before a cut is no escape.
        self._highest: dict[tuple[Card, int], int] = {}
        # An earlier supervisor may have seen higher caps than we do.
        self._trusts_what_is_held = bool(commands.caps_by_set(page.limits))

    @property
    def is_timing(self) -> bool:
        """Whether an escape is being timed, which for a short one takes frequent looks."""
        return self._patience.is_running_out

    @property
    def has_suspects(self) -> bool:
        """Whether the next look may confirm an escape."""
        return self.is_timing or not self._reported.issuperset(self._sightings)

    def look(self, uses: Uses, sample: Sample | None) -> list[Escape]:
        """The escapes that are new, or that have lasted long enough to stop the job. `uses` is part of `sample`."""
        slots = self._page.members() if any(uses.values()) else []
        earlier, self._sightings = self._sightings, dict(self._examine(uses, slots))
        self._trusts_what_is_held = False
        self._highest = {key: cap for key, cap in self._highest.items() if _may_return(key, uses)}
        # A process that has gone since the last look is not cleared by that.
        confirmed = {key: seen for key, seen in earlier.items() if _has_gone(key, uses)}
        confirmed |= {
            key: seen for key, seen in self._sightings.items() if key in earlier or not seen.is_excess
        }
        news = [seen.message for key, seen in confirmed.items() if key not in self._reported]
        self._reported.update(confirmed)
        if self._page.limits.strict:
            return [Escape(message, stops_the_job=True) for message in news]
        lasting = self._lasting(uses, sample) if sample and not self._page.limits.lenient else None
        return [*map(Escape, news), *([Escape(self._sightings[lasting].message, True)] if lasting else [])]

    def name_uncapped(self, lineages: Iterable[Sequence[str]]) -> list[str]:
        """A line for each new program that no override caps. The page also knows those that no look has caught."""
        return list(filter(None, (self._of_uncapped(lineage or [""], "a program") for lineage in lineages)))

    def _lasting(self, uses: Uses, sample: Sample) -> tuple[Card, int] | None:
        """The sighting that stops the job, if there is one."""
        grave = [key for key, seen in self._sightings.items() if seen.is_grave]
        lasting = self._patience.spent_by(
            sample.time,
            grave,
            outright=[key for key in grave if not self._sightings[key].is_excess],
            nested=[
                (card, pid)
                for card, pid in grave
                if any(map(self._is_in_inner_job, uses[card] if pid == _WHOLE_JOB else [pid]))
            ],
        )
        return lasting if lasting and lists_our_ids(sample) else None

    def _is_in_inner_job(self, pid: int) -> bool:
        """A process that has escaped may have lost every sign of its page, but an ancestor has that open."""
        return any(inner.supervisor for each in proc.ancestry(pid) for inner in self._inner_pages(each.pid))

    def _examine(self, uses: Uses, slots: Sequence[Member]) -> Iterator[tuple[tuple[Card, int], _Sighting]]:
        # Processes in different PID namespaces may share an ID. The slot that allows the most then counts.
        slots = sorted(slots, key=lambda slot: (slot.cap or _UNCAPPED) + slot.excused)
        for card, processes in uses.items():
            on_card = {slot.pid: slot for slot in slots if slot.is_on(card.uuid)}
            own = {
                pid: on_card.get(pid) or (on_card.get(proc.own_pid(pid)) if slots else None)
                for pid in processes
            }
            found = {pid: self._examine_process(card, pid, use, own[pid]) for pid, use in processes.items()}
            whole = self._examine_sum(card, processes, own)
            # The sum says nothing new about a process that is named already, unless only the sum is grave.
            if whole and not any(seen and seen.is_grave >= whole.is_grave for seen in found.values()):
                found[_WHOLE_JOB] = whole
            yield from (((card, pid), seen) for pid, seen in found.items() if seen)

    def _examine_process(self, card: Card, pid: int, use: int, slot: Member | None) -> _Sighting | None:
        cap = (slot.cap or _UNCAPPED) if slot else self._cap_without_guard(card, pid)
        cap = self._highest_cap(card, pid, cap, use)
        given = self._page.limits.cards
        strays = bool(given) and card.uuid not in given
        lacks_guard = self._job.expects_guard and not slot and card.vendor == NVIDIA and cap < _UNCAPPED
        if cap == _UNCAPPED and not strays:
            return self._mention_missing_override(card, pid)
        # `_is_on_a_gpu` is asked last: a process that has just ended has neither a slot nor a driver.
        if not ((strays or lacks_guard or use > cap) and _is_on_a_gpu(pid)):
            return None
        # It has lowered its own cap, and no look happened to see the earlier one.
        if slot and not strays and use <= min(cap + slot.excused, self._cap_without_guard(card, pid)):
            return None
        holds = f"{causes.name(pid)} holds {mib(use)} on {_short(card)}"
        cause = causes.of_escape(pid, self._job, slot, use - cap)
        if strays:
            return _Sighting(f"{holds}, which its job was not given: {cause}", is_grave=True)
        is_grave = use > cap + _slack([slot])
        if lacks_guard:
            how = f"past its cap of {mib(cap)}" if use > cap else "so it is uncapped"
            how = how if cap else "although a bad setting gives it no GPU"
            return _Sighting(f"{holds} without the guard, {how}: {cause}", is_grave)
        return _Sighting(f"{holds}, past its cap of {mib(cap)}: {cause}", is_grave, is_excess=True)

    def _mention_missing_override(self, card: Card, pid: int) -> _Sighting | None:
        if (card, pid) in self._reported or not (self._page.limits.capped_programs and _is_on_a_gpu(pid)):
            return None
        key = _process.override_key(_process.program_name(proc.command(pid)))
        message = self._of_uncapped([key], causes.name(pid))
        return _Sighting(message, is_grave=False) if message else None

    def _of_uncapped(self, lineage: Sequence[str], name: str) -> str:
        """Once for each program. `run` has named the job's own program at the start."""
        if (key := lineage[0]) in self._uncapped:
            return ""
        self._uncapped.add(key)
        own = self._page.limits
        is_told = not self._job.log_file and key == _process.override_key(own.about.program)
        if is_told or own.bounds(lineage) or not own.capped_programs:
            return ""
        return f"{name} uses a GPU without a cap: {causes.of_missing_override(key, own.capped_programs)}"

    def _examine_sum(
        self, card: Card, processes: Mapping[int, int], slots: Mapping[int, Member | None]
    ) -> _Sighting | None:
        bound, total = self._page.limits.job_limit, sum(processes.values())
        size = _caps.lowest([bound] if bound else [], self._index(card), card)
        limit = self._highest_cap(card, _WHOLE_JOB, size[0] if size else _UNCAPPED, total)
        if total <= limit:
            return None
        # NVML still lists a process that is ending, when its siblings may already have taken its share.
        living = {pid: use for pid, use in processes.items() if _is_on_a_gpu(pid)}
        if len(living) < 2 or (total := sum(living.values())) <= limit:
            return None
        largest = max(living, key=living.__getitem__)
        cause = causes.of_escape(largest, self._job, slots[largest], total - limit)
        return _Sighting(
            f"the job holds {mib(total)} on {_short(card)}, past its limit of {mib(limit)}, and most of that in "
            f"{causes.name(largest)}: {cause}",
            is_grave=total > limit + _slack(list(slots.values())),
            is_excess=True,
        )

    def _highest_cap(self, card: Card, pid: int, cap: int, use: int) -> int:
        highest = max(cap, self._highest.get((card, pid), 0), use if self._trusts_what_is_held else 0)
        self._highest[card, pid] = highest
        return highest

    def _cap_without_guard(self, card: Card, pid: int) -> int:
        """By the job's rules, or by those of a page that the process has made for its own settings."""
        name = _process.program_name(proc.command(pid))
        programs, own = _process.lineage(name, proc.variable(pid, _env.PROGRAMS)), self._page.limits
        job = [own.job_limit] if own.job_limit else []
        # A test's page stays open after the test, so its cap may no longer be in force.
        pages = [
            own,
            *(inner for inner in self._inner_pages(pid) if not inner.rule("temporary_limit", ())),
        ]
        sizes = (_caps.lowest([*each.bounds(programs), *job], self._index(card), card) for each in pages)
        # A page without a cap says nothing, unless there is no other.
        cap = max((size[0] for size in sizes if size), default=_UNCAPPED)
        if cap == _UNCAPPED:
            is_mistaken = bool(own.mistake(programs))
        else:
            is_unified = any((rule := each.rule("unified_memory", programs)) and rule.value for each in pages)
            is_mistaken = cap > (card.total or cap) and not is_unified
        # The guard would have given it no GPU. A program that has capped itself may have had one before its mistake.
        is_own_job = not self._job.launcher and pid == proc.pid_of(self._job.membership.root)
        return 0 if is_mistaken and not is_own_job else cap

    def _inner_pages(self, pid: int) -> Iterator[limits.Limits]:
        """The limits of each page inside the job's that the process is under."""
        opened = (os.path.dirname(path) for path in proc.open_files(pid) if folder.ROOT_MARK in path)
        for path in {*opened, *_membership.pages_named_by(pid)} - {self._page.folder, ""}:
            try:
                found = limits.decode(proc.read(os.path.join(path, folder.LIMITS)))
            except ValueError:
                continue
            if self._page.folder in found.within:
                yield found

    def _index(self, card: Card) -> int:
        """The limits of a placed job name their cards by UUID. Another job numbers them as its variables say."""
        order = (
            [] if self._page.limits.cards else [each.uuid for each in _devices.visible(self._job.visibility)]
        )
        return order.index(card.uuid) if card.uuid in order else -1


def lists_our_ids(sample: Sample) -> bool:
    """Whether NVML's process IDs mean what they mean here.

    In a container some drivers list the host's IDs. One of those may happen to be a member's, and a stranger's
    memory must not stop the job. Such a list also has IDs that no process has here.
    """
    listed = (pid for processes in sample.processes.values() for pid in processes or ())
    return proc.namespace() == proc.HOST_NAMESPACE or all(map(proc.process, listed))


def _slack(slots: Sequence[Member | None]) -> int:
    """How far these processes may pass a limit. The guard tells what loaded code has added to each."""
    return sum(slot.excused + _GUARDED_SLACK if slot else _UNGUARDED_SLACK for slot in slots)


def _has_gone(key: tuple[Card, int], uses: Uses) -> bool:
    card, pid = key
    return len(uses.get(card, ())) < 2 if pid == _WHOLE_JOB else pid not in uses.get(card, ())


def _may_return(key: tuple[Card, int], uses: Uses) -> bool:
    """A process that has left the card may only be parked."""
    return key[1] == _WHOLE_JOB or not _has_gone(key, uses) or proc.process(key[1]) is not None


def _is_on_a_gpu(pid: int) -> bool:
    """In a container NVML may give the host's IDs, and one of those may happen to be a member's."""
    if proc.read(f"/proc/{pid}/maps"):
        return proc.has_gpu_driver(pid)
    return proc.namespace() == proc.HOST_NAMESPACE and bool(proc.command(pid))  # another user's, or ending


def _short(card: Card) -> str:
    return card.uuid[:12] if card.uuid.startswith(("GPU-", "MIG-")) else card.uuid
