"""A place in the queue, for a new job or for one that grows."""

import abc
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from gpu_share import _devices
from gpu_share._devices import Card
from gpu_share._ledger import borrowing, kernel_locks, park_pipe, placement, record, scope, turns
from gpu_share._ledger.folder import STUCK_SECONDS, TOUCH_SECONDS, Entry, Folder
from gpu_share._ledger.record import CancelledError, LedgerError, LedgerRecord, NoRoomError
from gpu_share._ledger.space import Space
from gpu_share._log import log
from gpu_share._os.descriptors import write
from gpu_share._output import first_few
from gpu_share._sizes import mib

# The memory of a job that has just ended lingers, and looks for a moment as if it were outside the ledger.
_STALL_SECONDS = 1.0
# Even a job that will not wait for room waits this long for the lock.
_LEAST_PATIENCE = 1.0
# When the ledger has been removed, the holders' supervisors put their records back within a second.
_RESTORING_SECONDS = 2.0
# With fewer than this ahead of it, a waiter watches them all.
_NEAR = 4
# An idle waiter's pause grows to this for each place that it is from the front, up to the longest.
# Waking a Python process takes about half a millisecond of CPU time, whatever it then does.
_PAUSE_FOR_EACH_PLACE, _LONGEST_PAUSE = 0.25, 1.0
# An idle waiter reads the whole ledger this often for each place from the front, though it has seen no change.
_IDLE_LOOK_SECONDS = 10.0
# A short job may well end sooner than this, and is then not worth a warning.
_COMPLAINT_SECONDS, _MOST_NAMED = 3.0, 2

_Granted = TypeVar("_Granted")
_Self = TypeVar("_Self")


class RoomWaiter(abc.ABC, Generic[_Granted]):
    """One place in the queue, taken at the first `poll`, for one thread. Its `with` block gives it up.

    It is a record of its own, so it ends with its process. Others pass it if it stops polling.
    """

    def __init__(self, folder: Folder, job: LedgerRecord, cards: Iterable[Card]) -> None:
        self._folder, self._record = folder, job
        self._cards = {card.uuid: card for card in cards}
        self._name, self._wanted_name, self._descriptor = "", "", -1
        self._crowded_since: dict[str, float] = {}
        # What would have to change for a new look at the whole ledger to be worth its cost.
        self._watched: list[Entry] = []
        self._holders: list[Entry] = []
        self._last_locked = 0
        self._used: dict[Card, int] = {}
        self._lines: list[list[Entry]] = []
        self._looked = self._cost = self._next_look = self._next_holder_check = self._next_touch = (
            self._resume_at
        ) = 0.0
        # When the jobs that it watches last changed. The longer ago, the slower it polls.
        self._quiet_since = time.monotonic()
        self._ahead, self._is_unsettled = 0, False
        #: Why it waits.
        self.reason = ""
        #: Names the borrowers that it waits for and that cannot repay, once it has waited for a while.
        self.complaint = ""
        self._began = time.monotonic()

    def __str__(self) -> str:
        return amount(self._record.sizes.values(), self._record.gpus)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def pause(self) -> float:
        """Seconds until the next poll: few after a change, and more the longer that nothing happens."""
        depth = self._depth
        shortest = min(depth / 400, 0.25) if depth >= _NEAR else 0.005 if self._record.grows else 0.01
        # A request is waiting behind a job that grows, so that job stays brisk wherever it stands.
        share = 1 / 40 if self._record.grows else 1 / 3 if self._ahead else 1 / 15
        longest = min(_PAUSE_FOR_EACH_PLACE * (1 + self._ahead), _LONGEST_PAUSE)
        return max(shortest, min(share * (time.monotonic() - self._quiet_since), longest))

    @property
    def _depth(self) -> int:
        """How many waiters must go before there can be room for this one."""
        return min(map(len, self._lines), default=0)

    def cancel(self) -> None:
        """Leave the queue. Does nothing once the room is granted."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
            self._folder.remove_if_free(self._name)

    def wait(self, timeout: float | None = None) -> _Granted:
        """Poll until there is room, or raise NoRoomError after `timeout` seconds."""
        deadline, said = math.inf if timeout is None else time.monotonic() + timeout, False
        has_complained = False
        while True:
            # A timeout of 0 means not to wait for room, which a line at the lock says nothing about.
            if timeout == 0:
                granted = self.poll(STUCK_SECONDS)
            else:
                granted = self.poll(deadline=max(deadline, time.monotonic() + _LEAST_PATIENCE))
            if granted is not None:
                return granted
            if (left := deadline - time.monotonic()) <= 0:
                waited = f" after {timeout:g} s" if timeout else ""
                raise NoRoomError(f"no room for {self}{waited}: {self.reason}; see gpu-share status")
            if not said:
                log.info("waiting for %s: %s", self, self.reason)
                said = True
            if self.complaint and not has_complained:
                log.warning("%s", self.complaint)
                has_complained = True
            time.sleep(min(self.pause, left))

    def poll(self, patience: float | None = None, deadline: float = math.inf) -> _Granted | None:
        """What was asked for, if it is our turn and there is room. Cheap while nothing changes.

        `patience` and `deadline` bound the wait for the ledger's lock; see `Folder.locked`.
        """
        if time.monotonic() < self._resume_at:
            return None
        was_changed = self._touch()
        if was_changed or self._jobs_have_changed():
            self._quiet_since = time.monotonic()
        elif time.monotonic() < self._next_look and not self._room_was_freed():
            return None
        try:
            with self._folder.locked(patience, deadline) as directory:
                # Taken before the cards are measured, so that nothing freed in between is missed.
                self._used = {card: _in_use(card) for card in self._cards.values()}
                began = time.thread_time()
                entries = self._folder.entries(directory)
                self._looked, self._cost = time.monotonic(), time.thread_time() - began
                if self._descriptor >= 0 and all(entry.name != self._name for entry in entries):
                    # Somebody has removed our record, and so perhaps those of the jobs that we wait for.
                    self.cancel()
                    self._next_look, self._resume_at = 0, time.monotonic() + _RESTORING_SECONDS
                    return None
                return self._look(directory, entries)
        except NoRoomError:
            self.cancel()
            raise

    @abc.abstractmethod
    def _look(self, directory: int, entries: Sequence[Entry]) -> _Granted | None: ...

    @abc.abstractmethod
    def _grant(
        self, directory: int, job: LedgerRecord, chosen: Mapping[str, Space], entries: Sequence[Entry]
    ) -> _Granted | None: ...

    def _take_advance(self, job: LedgerRecord, spaces: Mapping[str, Space]) -> None:
        """The room in `spaces` is ours, and the rest is on its way from jobs that leave the card."""

    def _touch(self) -> bool:
        """Show that we still wait, and say whether somebody has changed or removed our record."""
        if self._descriptor < 0 or time.monotonic() < self._next_touch:
            return False
        self._next_touch = time.monotonic() + TOUCH_SECONDS
        try:
            os.utime(self._descriptor)
            is_gone = not os.fstat(self._descriptor).st_nlink
            return is_gone or self._folder.read(self._name, self._descriptor) != self._record
        except (OSError, LedgerError):
            return True

    def _room_was_freed(self) -> bool:
        """A waiter behind the front checks only after somebody has locked the ledger, as the front does on news."""
        if self._lines:
            if (
                time.monotonic() < self._next_holder_check
                or (locked := self._folder.last_locked()) == self._last_locked
            ):
                return False
            self._last_locked = locked
            if not all(map(self._folder.unchanged, self._holders)):
                return True
        return any(_in_use(card) < used for card, used in self._used.items())

    def _jobs_have_changed(self) -> bool:
        if not all(map(self._folder.unchanged, self._watched)):
            return True
        for line in self._lines:
            # While the job halfway ahead still waits, so do we. Once it has gone, so have those before it.
            while len(line) >= _NEAR and not self._folder.unchanged(line[len(line) // 2 - 2]):
                del line[: len(line) // 2 - 1]
                if len(line) < _NEAR:
                    return True
                self._plan_next_look()
            if len(line) < _NEAR and not all(map(self._folder.unchanged, line)):
                return True
        return False

    def _in_line(self, entries: Sequence[Entry]) -> LedgerRecord:
        """Our record as it stands, with a ticket."""
        own = next((entry.record for entry in entries if entry.name == self._name), None)
        if own and own.cancelled:
            raise CancelledError(f"the wait for {self} was ended by gpu-share cancel")
        if not own:
            ticket = max((entry.record.ticket for entry in entries), default=0) + 1
            own = replace(self._record, ticket=ticket)
        self._record = own
        return own

    def _take_turn(
        self, directory: int, job: LedgerRecord, spaces: Mapping[str, Space], entries: Sequence[Entry]
    ) -> _Granted | None:
        """Take the room; or else stay in the queue, and ask the jobs that must be parked."""
        others = [e for e in scope.rivals(entries, job.parent, job.sizes) if e.name != self._name]
        waiting = {id(entry.record): entry for entry in others if not entry.record.held}
        line = turns.in_order([job, *(entry.record for entry in waiting.values())])
        ahead = line[: next(place for place, each in enumerate(line) if each is job)]
        needed = turns.lacking(job, spaces)
        outlook = turns.serve(ahead if any(needed.sizes.values()) else [], spaces)
        chosen = placement.choose(needed, outlook.left, self._last_turn(directory))
        fits = _fits(needed, chosen, spaces)
        unknown = self._cards_of_unknown_room(needed, entries) if fits else []
        if unknown:
            known = {uuid: space for uuid, space in outlook.left.items() if uuid not in unknown}
            chosen = placement.choose(needed, known, self._last_turn(directory))
        if not fits:
            self.reason = _reason(job, spaces, len(ahead))
        elif not _fits(needed, chosen, spaces):
            self.reason = (
                f"the record of a running job was removed from the ledger {self._folder.path}, and that job "
                "has yet to put it back (continue the job if it is suspended)"
            )
        elif (granted := self._grant(directory, job, {u: spaces[u] for u in chosen}, entries)) is not None:
            self._note_turn(directory, chosen)
            return granted
        debtors = turns.debtors(job, outlook.left)
        self._store(directory, replace(job, stalled=self._stalled(needed, spaces), awaits=debtors))
        self._name_overdue([e for e in others if e.name in debtors and e.record.overdue])
        if victims := turns.serve([job], outlook.left).victims:
            self.reason += ", idle jobs will leave the GPU for a job that waits"
        for name in (*victims, *debtors):
            park_pipe.ask(self._folder.path, name)
        if victims and not outlook.victims:
            self._take_advance(job, outlook.left)
        # A borrower may pass those ahead of it, also because one behind it has begun to wait.
        borrows = bool(job.grows and job.limit)
        at_front = borrows or any(space.spare is None for space in outlook.left.values())
        holders = [entry for entry in others if entry.record.held]
        # These waits end by the clock or by a change that polling does not see.
        is_stalling = len(self._crowded_since) > len(self._record.stalled)
        self._is_unsettled = fits or is_stalling or borrows or bool(victims or outlook.victims or debtors)
        self._watch([waiting[id(each)] for each in ahead], holders, at_front=at_front)
        return None

    def _name_overdue(self, overdue: Sequence[Entry]) -> None:
        if not overdue:
            return
        names = first_few([_debtor(each) for each in overdue], _MOST_NAMED)
        self.reason += f", and these borrowers cannot repay: {names}"
        if time.monotonic() - self._began >= _COMPLAINT_SECONDS:
            self.complaint = (
                f"the wait for {self} lasts until these borrowers repay or end, and so far they cannot: {names}. "
                "Give such a job a request that covers what it keeps"
            )

    def _cards_of_unknown_room(self, needed: LedgerRecord, entries: Sequence[Entry]) -> list[str]:
        """The cards on which a running job's record has been removed, and is not back yet."""
        cards = [uuid for uuid, size in needed.sizes.items() if size]
        # A job grows each time that it wakes. While its own file has never gone, the ledger was not emptied.
        if not cards or any(entry.name == needed.grows and not entry.record.restored for entry in entries):
            return []
        return kernel_locks.cards_with_removed_records(self._folder.path, (e.name for e in entries), cards)

    def _too_large(self, job: LedgerRecord, spaces: Mapping[str, Space]) -> str | None:
        fitting = [uuid for uuid, space in spaces.items() if job.most(uuid) <= space.total]
        if len(fitting) >= job.gpus:
            return None
        most = amount(map(job.most, job.sizes), job.gpus)
        most = f"a cap of {most}, which the job must be able to borrow up to," if job.limit else most
        if not job.parent:
            return f"{most} can never fit on the GPUs that this job may use; ask for less"
        holds = amount([space.total for space in spaces.values()], len(spaces)) if spaces else "other GPUs"
        return (
            f"{most} can never fit in the reservation that this job runs inside, which holds {holds}; "
            "ask for less here, or for more in the outer job"
        )

    def _last_turn(self, directory: int) -> str | None:
        return self._folder.last_turn(directory) if self._record.policy == "round-robin" else None

    def _note_turn(self, directory: int, chosen: Sequence[str]) -> None:
        if self._record.policy == "round-robin":
            self._folder.set_turn(directory, chosen[-1])

    def _stalled(self, needed: LedgerRecord, spaces: Mapping[str, Space]) -> list[str]:
        """The cards that have been too full for it for a while, even if every working job ended."""
        now = time.monotonic()
        best = {uuid: turns.at_best(s, needed.grows, outside=s.outside) for uuid, s in spaces.items()}
        crowded = [uuid for uuid, space in best.items() if not borrowing.admits(needed, uuid, space)]
        self._crowded_since = {uuid: self._crowded_since.get(uuid, now) for uuid in crowded}
        return [uuid for uuid in crowded if now - self._crowded_since[uuid] >= _STALL_SECONDS]

    def _watch(self, ahead: list[Entry], holders: list[Entry], *, at_front: bool) -> None:
        """The front watches the cards. The others watch those ahead, so a long queue stays cheap."""
        self._lines, self._watched, self._ahead = [], holders + ahead[-8:], len(ahead)
        if not at_front:
            claims = [turns.claims(entry.record) for entry in ahead]
            lines = (
                [e for e, cards in zip(ahead, claims, strict=True) if uuid in cards] for uuid in self._cards
            )
            self._lines, self._watched = [line for line in lines if line], []
        self._holders, self._last_locked = holders, self._folder.last_locked()
        self._plan_next_look()

    def _plan_next_look(self) -> None:
        """When to read the whole ledger again in case a change was missed. A long queue does so less often."""
        depth = self._depth
        affordable = min(40 * self._cost * (1 + depth) ** 2, 2 + 20 * depth)
        self._next_holder_check = self._looked + max(0.25 + depth / 4, affordable)
        idle = min(2 * (self._looked - self._quiet_since), _IDLE_LOOK_SECONDS) * (1 + self._ahead)
        self._next_look = max(self._next_holder_check, self._looked + (0 if self._is_unsettled else idle))

    def _store(self, directory: int, job: LedgerRecord) -> None:
        if self._descriptor < 0:
            # Another process of the same job may be waiting under the job's ID already.
            is_taken = os.path.lexists(os.path.join(self._folder.path, self._wanted_name))
            self._name, self._descriptor = self._folder.create(
                directory, job, "" if is_taken else self._wanted_name
            )
        elif job != self._record:
            write(self._descriptor, record.encode(job))
        self._record = job


def amount(sizes: Iterable[int], gpus: int) -> str:
    """A request in words."""
    each = sorted(set(sizes)) or [0]
    text = mib(each[0]) + (f" to {mib(each[-1])}" if each[1:] else "")
    return text + (f" on each of {gpus} GPUs" if gpus > 1 else "")


def _debtor(entry: Entry) -> str:
    job = entry.record
    borrowed = mib(max(map(job.borrowed, job.sizes), default=0))
    return f"job {entry.name[:8]} ({(job.label or job.command)[:30]!r}, {borrowed} above its request)"


def _fits(needed: LedgerRecord, chosen: Sequence[str], spaces: Mapping[str, Space]) -> bool:
    """Room that is only on its way, from a job that parks for an earlier waiter, cannot be taken yet."""
    return bool(chosen) and all(borrowing.admits(needed, uuid, spaces[uuid]) for uuid in chosen)


def _in_use(card: Card) -> int:
    memory = _devices.memory(card)
    return memory.used if memory else 0


def _reason(job: LedgerRecord, spaces: Mapping[str, Space], ahead: int) -> str:
    best = max(spaces.values(), key=lambda space: space.room + space.held_by(job.grows))
    own = best.held_by(job.grows)
    where = "in the outer job's reservation" if job.parent else "on a GPU"
    parts = [f"the most room {where} is {mib(best.room + own)}"]
    others = [holder for holder in best.holders if holder.name != job.grows]
    if borrowed := sum(holder.borrowed for holder in others):
        parts.append(f"other jobs have borrowed {mib(borrowed)} there")
    limits = [holder.limit - holder.request for holder in others]
    burst = max([*limits, *(job.limit[uuid] - job.request[uuid] for uuid in job.limit)], default=0)
    if burst and not (job.grows and borrowed):
        parts.append(f"{mib(burst)} is kept free so that a job with a request can borrow up to its cap")
    if best.outside:
        parts.append(f"programs without a reservation hold {mib(best.outside)} there")
    if turns.is_shut_out(job, spaces):
        staying = sum(holder.staying for holder in best.holders if holder.name != job.grows)
        parts.append(
            f"jobs that are idle or wait for more hold {mib(staying)} there and cannot leave the GPU "
            "(end one, or start them with --idle swap or --idle park; "
            "a job that has that option says in its log why it stays)"
        )
    if ahead:
        parts.insert(
            0 if burst else len(parts), "1 job is ahead" if ahead == 1 else f"{ahead} jobs are ahead"
        )
    return ", ".join(parts)
