"""Changing what a running job holds: less while it rests or is parked, and its cap again when it works."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from gpu_share import _devices
from gpu_share._ledger import borrowing, park_pipe, record, scope, turns
from gpu_share._ledger.folder import STUCK_SECONDS, Entry, Folder
from gpu_share._ledger.record import RESTING, WORKING, LedgerError, LedgerRecord, NoRoomError
from gpu_share._ledger.space import Space
from gpu_share._ledger.waiter import RoomWaiter
from gpu_share._os.descriptors import write
from gpu_share._sizes import mib

# A wait fails only after it has looked like a deadlock for this long.
GRACE_SECONDS = 2.0
# A record that was removed under a live job is back within a second.
_MISSING_SECONDS = 10.0
# The memory of a job that has just ended lingers for less than this.
_UNSAFE_SECONDS = 1.0
# After an advance the others get the lock for a moment. The ledger is then read often for a while, since a look can
# misjudge the room while memory is on the move.
_YIELD_SECONDS, _HURRY_SECONDS = 0.002, 0.25
_NOTHING: Mapping[str, int] = MappingProxyType({})


class Bursts(NamedTuple):
    """What a job always holds, and the most that it may borrow up to. Empty for one that does not borrow."""

    request: Mapping[str, int] = _NOTHING
    limit: Mapping[str, int] = _NOTHING

    def are_within(self, job: LedgerRecord) -> bool:
        """Whether a held record promises that much already."""
        has_request = all(size <= job.request.get(u, job.sizes.get(u, 0)) for u, size in self.request.items())
        return has_request and all(u in job.sizes and size <= job.most(u) for u, size in self.limit.items())


_NO_BURSTS = Bursts()


class Lease:
    """Changes the record of a running job. It is for one thread, and does not keep the reservation alive."""

    def __init__(self, path: str, patience: float = STUCK_SECONDS) -> None:
        """A change raises BusyError if the ledger stays locked for `patience` seconds."""
        self._patience = patience
        folder, self._name = os.path.split(path)
        self._folder = Folder(folder)
        self._pipe = -1
        try:
            self._descriptor = self._folder.open(self._name)
        except OSError as error:
            raise LedgerError(f"the reservation {path} cannot be changed: {error.strerror}") from None

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The record stays as it is, but nobody will ask this job to park. Idempotent."""
        for descriptor in (self._descriptor, self._pipe):
            if descriptor >= 0:
                os.close(descriptor)
        self._descriptor = self._pipe = -1

    @property
    def record(self) -> LedgerRecord:
        """The record as it stands. Two equal readings are not torn by a write, so the lock is seldom needed."""
        with contextlib.suppress(LedgerError):
            if (first := self._read()) == self._read():
                return first
        with self._folder.locked(self._patience):
            return self._read()

    @property
    def sizes(self) -> Mapping[str, int]:
        """What is held now, in bytes by card UUID."""
        return self.record.sizes

    @property
    def park_requests(self) -> int:
        """Readable when a waiter wants this job parked. Reading this puts back a pipe that was removed."""
        path = os.path.join(self._folder.path, park_pipe.name_for(self._name))
        try:
            if self._pipe < 0:
                self._pipe = park_pipe.listen(path)
            elif not os.fstat(self._pipe).st_nlink and os.path.lexists(f"{self._folder.path}/{self._name}"):
                fresh = park_pipe.listen(path)
                os.dup2(fresh, self._pipe, inheritable=False)
                os.close(fresh)
        except OSError as error:
            raise LedgerError(f"{path} cannot be made: {error.strerror}") from None
        return self._pipe

    def settle(
        self,
        sizes: Mapping[str, int],
        *,
        state: str = WORKING,
        idle_since: float = 0,
        parkable: bool = False,
        cap: Mapping[str, int],
        bursts: Bursts = _NO_BURSTS,
        overdue: bool = False,
        keeps: Mapping[str, int] = _NOTHING,
    ) -> None:
        """Hold no more than `sizes`, and ask for `cap` to work again. Never takes room, and never waits for it.

        While nested jobs draw on this one it keeps all that it has, and counts as working.
        """
        if parkable:
            park_pipe.drain(self.park_requests)
        with self._folder.locked(self._patience) as directory:
            job = replace(self._read(), cap=dict(cap), keeps=dict(keeps), leaving=0)
            if not self._has_children(self._folder.entries(directory)):
                job = _lowered(_narrowed(job, bursts), sizes)
                job = replace(job, state=state, idle_since=idle_since, parkable=parkable, overdue=overdue)
            write(self._descriptor, record.encode(job))

    def lower(self, sizes: Mapping[str, int]) -> Mapping[str, int]:
        """Hold no more than `sizes` while the job is still leaving the card. Returns what it holds."""
        with self._folder.locked(self._patience) as directory:
            job = self._read()
            if not self._has_children(self._folder.entries(directory)):
                job = _lowered(job, sizes)
                write(self._descriptor, record.encode(job))
            return job.sizes

    def cut(self, sizes: Mapping[str, int]) -> None:
        """Hold less because the cap is lower. What the job uses beyond that is counted until it is freed."""
        with self._folder.locked(self._patience):
            job = self._read()
            less = {uuid: min(size, sizes.get(uuid, size)) for uuid, size in job.sizes.items()}
            write(self._descriptor, record.encode(replace(job, sizes=less, cut=True)))

    def grow(
        self,
        sizes: Mapping[str, int],
        *,
        restoring: Mapping[str, int] = _NOTHING,
        optional: bool = False,
        bursts: Bursts = _NO_BURSTS,
    ) -> "Growth":
        """Queue for the whole of `sizes`, and keep what is held meanwhile.

        `restoring` must also be really free. `optional` says that the job goes on while it waits.
        """
        wanted = replace(
            self.record,
            sizes=dict(sizes),
            gpus=len(sizes),
            policy="spread",
            held=False,
            since=time.time(),
            grows=self._name,
            optional=optional,
            state=WORKING,
            parkable=False,
            restored=False,
        )
        return Growth(self, wanted.with_bursts(*bursts), restoring)

    def is_asked_to_repay(self) -> bool:
        """Whether a waiter needs what this job has borrowed."""
        with self._folder.locked(self._patience) as directory:
            waiters = (e.record for e in self._folder.entries(directory) if not (e.record.held or e.stopped))
            return any(self._name in waiter.awaits and not waiter.cancelled for waiter in waiters)

    def is_asked_to_park(self) -> bool:
        """Whether a waiter needs this job parked. After True, `settle` as parked, or as not parkable if that fails."""
        park_pipe.drain(self.park_requests)
        with self._folder.locked(self._patience) as directory:
            job, entries = self._read(), self._folder.entries(directory)
            if not (job.parkable or job.leaving):  # it is asked to repay
                return False
            parent = scope.parent_of(job, entries)
            waiters = [e.record for e in scope.rivals(entries, parent, job.sizes) if not e.record.held]
            wanted = {uuid for waiter in waiters for uuid in waiter.sizes}
            spaces = scope.spaces([c for c in _devices.everything() if c.uuid in wanted], entries, parent)
            is_asked = self._name in turns.serve(turns.in_order(waiters), spaces).victims
            if is_asked != bool(job.leaving):
                write(self._descriptor, record.encode(replace(job, leaving=time.time() if is_asked else 0)))
            return is_asked

    def _read(self) -> LedgerRecord:
        """After a removal, use the deleted file until the record has been restored from it to a new one."""
        if not os.fstat(self._descriptor).st_nlink:
            with contextlib.suppress(FileNotFoundError):
                removed, self._descriptor = self._descriptor, self._folder.open(self._name)
                os.close(removed)
        return self._folder.read(self._name, self._descriptor)

    def _has_children(self, entries: Sequence[Entry]) -> bool:
        return any(entry.record.parent == self._name for entry in entries)


def _lowered(job: LedgerRecord, sizes: Mapping[str, int]) -> LedgerRecord:
    """The record with no more than `sizes`. The use that it had published is out of date, and is dropped."""
    return replace(job, sizes={u: min(size, sizes.get(u, 0)) for u, size in job.sizes.items()}, used={})


def _narrowed(job: LedgerRecord, bursts: Bursts) -> LedgerRecord:
    """Only a grant may promise more, since others were admitted beside what the record says."""
    request = {u: min(bursts.request.get(u, 0), job.request.get(u, size)) for u, size in job.sizes.items()}
    return job.with_bursts(request, {u: min(bursts.limit.get(u, 0), job.most(u)) for u in job.sizes})


class Growth(RoomWaiter[Mapping[str, int]]):
    """A running job's place in the queue. `poll` raises NoRoomError if the wait could never end."""

    def __init__(self, lease: Lease, wanted: LedgerRecord, restoring: Mapping[str, int]) -> None:
        super().__init__(lease._folder, wanted, [c for c in _devices.everything() if c.uuid in wanted.sizes])
        self._lease = lease
        #: Bytes that must also be really free. Set it if the job is parked while it waits.
        self.restoring = restoring
        #: Set it if the job can use part of its room before it has all. It is called with what the job then holds.
        self.on_advance: Callable[[Mapping[str, int]], None] | None = None
        self._hurries_until = 0.0
        self._granted: Mapping[str, int] | None = None
        self._last_possible = self._last_seen = self._last_safe = time.monotonic()
        self._sizes, self._bursts = wanted.sizes, Bursts(wanted.request, wanted.limit)

    def resize(self, sizes: Mapping[str, int]) -> None:
        """Wait for other sizes on the same cards, without losing the place in the queue."""
        self._sizes, self._next_look = dict(sizes), 0
        self._last_possible = time.monotonic()

    def poll(self, patience: float | None = None, deadline: float = math.inf) -> Mapping[str, int] | None:
        """The sizes now held, once the job has them."""
        return super().poll(patience, deadline) if self._granted is None else self._granted

    def _look(self, directory: int, entries: Sequence[Entry]) -> Mapping[str, int] | None:
        held = next((entry.record for entry in entries if entry.name == self._record.grows), None)
        if not held:
            self._wait_for_own_record()
            return None
        self._last_seen = time.monotonic()
        parent = scope.parent_of(held, entries)
        job = replace(self._in_line(entries), sizes=self._sizes, parent=parent, priority=held.priority)
        spaces = scope.spaces(self._cards.values(), entries, job.parent, None if job.optional else job.grows)
        if problem := self._too_large(job, spaces):
            raise NoRoomError(problem)
        job = self._with_limit_in_reach(job, spaces)
        was_queued = self._descriptor >= 0
        if (granted := self._take_turn(directory, job, spaces, entries)) is not None:
            return granted
        if time.monotonic() < self._hurries_until:
            self._next_look = 0
        if not (was_queued and self._is_endless(job, spaces, entries)):
            self._last_possible = time.monotonic()
        elif time.monotonic() - self._last_possible >= GRACE_SECONDS:
            raise NoRoomError(
                f"the wait for {self} could never end, as no job that holds memory can go on: {self.reason}; "
                "run fewer of these jobs at once, or reserve the most that each needs from its start (--memory)"
            )
        return None

    def _with_limit_in_reach(self, job: LedgerRecord, spaces: Mapping[str, Space]) -> LedgerRecord:
        """Memory outside the ledger may have taken the room for a borrower's limit. It still gets what is free."""
        endangered = {holder.name for space in spaces.values() for holder in borrowing.endangered(space)}
        if job.grows not in endangered:
            self._last_safe = time.monotonic()
        if time.monotonic() - self._last_safe < _UNSAFE_SECONDS:
            return job.with_bursts(*self._bursts)
        return job.with_bursts(self._bursts.request, job.sizes)

    def _take_advance(self, job: LedgerRecord, spaces: Mapping[str, Space]) -> None:
        if not self.on_advance:
            return
        held = self._lease._read()
        free = {uuid: borrowing.room_for_newcomer(space) for uuid, space in spaces.items()}
        sizes = held.sizes | {
            uuid: max(held.sizes[uuid], min(size, spaces[uuid].held_by(job.grows) + free[uuid]))
            for uuid, size in job.sizes.items()
            if uuid in spaces and uuid in held.sizes
        }
        if sizes != held.sizes:
            write(self._lease._descriptor, record.encode(replace(held, sizes=sizes)))
            self.on_advance(sizes)
            now = time.monotonic()
            self._resume_at, self._hurries_until = now + _YIELD_SECONDS, now + _HURRY_SECONDS

    def _wait_for_own_record(self) -> None:
        self.reason = "the job's record has gone from the ledger"
        self._next_look = 0
        if time.monotonic() - self._last_seen >= _MISSING_SECONDS:
            raise NoRoomError(f"no room for {self}: {self.reason} {self._folder.path}; start the job again")

    def _is_endless(self, job: LedgerRecord, spaces: Mapping[str, Space], entries: Sequence[Entry]) -> bool:
        if job.optional or not turns.is_shut_out(job, spaces):
            return False
        rivals = scope.rivals(entries, job.parent, job.sizes)
        waiters = turns.in_order([entry.record for entry in rivals if not entry.record.held])
        growing = {waiter.grows for waiter in waiters}
        caps = [
            replace(e.record, sizes=e.record.cap, gpus=len(e.record.cap), grows=e.name)
            for e in rivals
            if (e.record.keeps or (e.record.state == RESTING and not e.listens)) and e.name not in growing
        ]
        return turns.must_give_up(job, waiters, caps, spaces)

    def _grant(
        self, directory: int, job: LedgerRecord, chosen: Mapping[str, Space], entries: Sequence[Entry]
    ) -> Mapping[str, int] | None:
        for uuid in chosen.keys() & self.restoring.keys():
            memory = _devices.memory(self._cards[uuid])
            free = memory.free if memory else 0
            if free < self.restoring[uuid]:
                self.reason = f"waking takes {mib(self.restoring[uuid])}, and only {mib(free)} is really free"
                return None
        held = self._lease._read()
        sizes = dict(held.sizes)
        sizes |= {u: max(size, sizes.get(u, 0)) for u, size in job.sizes.items() if u in chosen}
        outside = {
            uuid: chosen[uuid].outside if uuid in chosen else held.outside.get(uuid, 0) for uuid in sizes
        }
        grown = replace(
            held, sizes=sizes, gpus=len(sizes), outside=outside, state=WORKING, parkable=False, leaving=0
        )
        grown = replace(grown, overdue=False).with_bursts(*self._bursts)
        write(self._lease._descriptor, record.encode(grown))
        self.cancel()
        self._granted = sizes
        return sizes
