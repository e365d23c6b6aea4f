"""Making a job's reservation follow what its processes need.

Each process puts its claim in its slot (core/room.c). In each round the resizer answers the process that has asked
longest, gives back the room that nobody claims, and has the job repay or park if another waits.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_share import _devices, _ledger
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._ledger import Bursts, Growth, Lease, LedgerError, NoRoomError, Reservation, Ticket
from gpu_share._ledger.folder import BusyError
from gpu_share._os import proc
from gpu_share._page.limits import PENDING, Room
from gpu_share._page.members import State
from gpu_share._sizes import mib
from gpu_share._supervisor import claims, placing
from gpu_share._supervisor.description import JobDescription
from gpu_share._supervisor.parking import Parking
from gpu_share._supervisor.repaying import Repayment
from gpu_share._supervisor.slots import Seat, Slots

# Seconds between rounds: while nothing happens, and while a process waits or is being parked.
_CALM, _BRISK = 1.0, 0.05
# The longest wait for the ledger's lock in one round. The supervisor has other work.
_PATIENCE = 0.25
# A wait is mentioned once it has lasted this long.
_WORTH_A_WORD = 0.5
# The ledger counts as broken once it has failed for this long.
_BROKEN_FOR = 10.0
_CORRECTING_SECONDS = 0.5


@dataclass
class _Wait:
    """One process's request. It is known by its slots and their counts of requests."""

    key: tuple[tuple[int, int], ...]
    since: float
    sizes: Mapping[str, int] = field(default_factory=dict)
    bursts: Bursts = field(default_factory=Bursts)
    queue: Growth | Ticket | None = None
    has_waited: bool = False

    def leave_queue(self) -> None:
        if self.queue:
            self.queue.cancel()
        self.queue = None


class Resizer:
    """`on_placed` is given the reservation of a job that asks for room only when it starts CUDA."""

    def __init__(self, slots: Slots, job: JobDescription, on_placed: Callable[[Reservation], None]) -> None:
        self._slots, self._job, self._on_placed = slots, job, on_placed
        #: When the next round is due, and the descriptors that call for one sooner.
        self.due = 0.0
        self.news: list[int] = []
        self._lease: Lease | None = None
        self._parking: Parking | None = None
        self._repayment = Repayment(slots)
        self._exit_notices: dict[int, list[int]] = {}
        self._park_requests: list[int] = []
        self._wait: _Wait | None = None
        self._asking_since: dict[tuple[int, int], float] = {}
        self._settled: object = None
        self._held: Mapping[str, int] = {}
        self._is_wanted_parked = self._has_given_back = False
        self._last_on_a_card = self._last_sound = time.monotonic()
        self._last_locked = 0
        slots.manage()

    def tend(self, ready: Collection[int], *, has_rung: bool) -> None:
        """Do a round if it is due, if the bell has rung, if a member has ended or if a waiter wants the job parked."""
        if not (has_rung or time.monotonic() >= self.due or any(each in ready for each in self.news)):
            return
        if any(each in ready for each in self._park_requests):
            self._is_wanted_parked = True
            self._repayment.note_call()
        seats, self._park_requests = self._slots.seats(), []
        try:
            pause = self._round(seats)
            self._park_requests = (
                [self._lease.park_requests] if self._lease and not self._is_wanted_parked else []
            )
            self._last_sound = time.monotonic()
        except (LedgerError, OSError) as error:
            pause = self._do_without_ledger(error)
        self._follow({member.pid for _, member in seats}, ready)
        self.due = time.monotonic() + pause
        self.news = [
            *self._park_requests,
            *(each for notice in self._exit_notices.values() for each in notice),
        ]

    def close(self) -> None:
        self._end_wait()
        self._follow(set(), ())
        if self._lease:
            self._lease.close()

    def _follow(self, pids: set[int], ready: Collection[int]) -> None:
        """Have a notice of each member's end. One that has been heard is closed, or it would be heard for ever."""
        for pid, notice in self._exit_notices.items():
            while notice and (pid not in pids or notice[0] in ready):
                os.close(notice.pop())
        known = self._exit_notices
        self._exit_notices = {pid: known[pid] if pid in known else proc.exit_notice(pid) for pid in pids}

    def _round(self, seats: Sequence[Seat]) -> float:
        """Returns the seconds until the next is due."""
        # An answer during the parking would not allow for the restore.
        if self._parking and self._parking.is_under_way(seats):
            self._hand_over(seats)
            return _BRISK
        # A new supervisor restores a removed record with the room that the job had at its start. Other jobs may
        # hold that room by now, so shrink the record before granting anything from it.
        if not (self._has_given_back or self._is_pending) and self._open_lease().record.restored:
            self._give_back(seats)
        while (asker := self._first_in_line(seats)) and self._answer(asker, seats):
            seats = self._slots.seats()
        pause = self._wait.queue.pause if self._wait and self._wait.queue else _BRISK if asker else _CALM
        seats = self._slots.seats() if asker else seats  # it may have been given an advance
        return pause if self._is_pending else min(pause, self._give_back(seats))

    def _hand_over(self, seats: Sequence[Seat]) -> None:
        """Give room back as a swap frees it, so that the waiter can copy its data in meanwhile."""
        sizes = claims.sizes([member for _, member in seats], self._terms)
        if not claims.covers(sizes, self._held):
            self._held = self._open_lease().lower(sizes)

    def _advance(self, asker: Sequence[Seat], seats: Sequence[Seat], held: Mapping[str, int]) -> None:
        """Pass on to a swapped process the part of its room that the job has got so far."""
        others = claims.sizes([seat.member for seat in seats if seat not in asker], self._terms)
        for seat in asker:
            for uuid in filter(seat.member.is_on, held):
                self._slots.advance(seat, max(0, held[uuid] - others.get(uuid, 0)))
        self._settled = None

    @property
    def _is_pending(self) -> bool:
        room = self._slots.page.limits.room
        return bool(room and room.placing == PENDING)

    @property
    def _timeout(self) -> float | None:
        room = self._slots.page.limits.room
        return room.timeout if room else None

    @property
    def _terms(self) -> claims.Terms:
        limits, cards = self._slots.page.limits, _devices.everything()
        card_sizes = {card.uuid: card.total for card in cards if card.total}
        exclusive = [card.uuid for card in cards if card.exclusive and not _devices.has_mps()]
        room = limits.room or Room((), "")
        return claims.Terms(dict(room.sizes), card_sizes, exclusive, dict(room.limits))

    def _open_lease(self) -> Lease:
        self._lease = self._lease or Lease(self._slots.page.limits.about.record, _PATIENCE)
        return self._lease

    def _first_in_line(self, seats: Sequence[Seat]) -> list[Seat]:
        """The asking slots of the process that has asked longest. A suspended one could not take its room up."""
        asking = {
            (seat.number, seat.member.request): seat
            for seat in seats
            if claims.is_asking(seat.member) and (self._is_pending or not proc.is_stopped(seat.member.pid))
        }
        self._asking_since = {key: self._asking_since.get(key, time.monotonic()) for key in asking}
        first = min(asking, key=self._asking_since.__getitem__, default=None)
        keys = tuple(
            key for key, seat in asking.items() if first and seat.member.pid == asking[first].member.pid
        )
        if self._wait and self._wait.key != keys:
            self._end_wait()
        if first and not self._wait:
            self._wait = _Wait(keys, self._asking_since[first])
        return [asking[key] for key in keys]

    def _answer(self, asker: Sequence[Seat], seats: Sequence[Seat]) -> bool:
        """False while it must wait on."""
        wait = self._wait
        assert wait
        try:
            if not (self._find_place(wait) if self._is_pending else self._find_room(wait, asker, seats)):
                if not wait.has_waited:
                    self._slots.note_queued(asker)
                self._bear(wait)
                return False
        except (NoRoomError, SettingsError) as error:
            self._slots.say(f"process {asker[0].member.pid} gets no GPU memory: {error}")
            self._slots.answer(asker, granted=False)
        else:
            self._slots.answer(asker, granted=True)
        self._end_wait()
        return True

    def _find_place(self, wait: _Wait) -> bool:
        assert self._job.late_request
        wait.sizes = self._job.late_request.sizes
        wait.queue = wait.queue or placing.enqueue(self._slots.page, self._job)
        assert isinstance(wait.queue, _ledger.Ticket)
        if reservation := wait.queue.poll(_PATIENCE):
            self._on_placed(reservation)
            placing.announce(self._slots.page, reservation)
            self._last_on_a_card = time.monotonic()
        return bool(reservation)

    def _find_room(self, wait: _Wait, asker: Sequence[Seat], seats: Sequence[Seat]) -> bool:
        members, waking = [member for _, member in seats], [member for _, member in asker]
        lease, terms = self._open_lease(), self._terms
        sizes, restoring = claims.sizes(members, terms, waking), claims.to_restore(waking, terms)
        bursts = claims.bursts(members, terms, waking)
        if (sizes, bursts) != (wait.sizes, wait.bursts) or not wait.queue:
            held = lease.record
            if not restoring and claims.covers(held.sizes, sizes) and bursts.are_within(held):
                return True
            if isinstance(wait.queue, Growth) and (sizes.keys(), bursts) == (wait.sizes.keys(), wait.bursts):
                # A borrower asks for less once it has to wait. If it left the queue for that, others could pass.
                wait.queue.resize(sizes)
            else:
                wait.leave_queue()
                wait.queue = lease.grow(sizes, bursts=bursts)
            wait.sizes, wait.bursts = sizes, bursts
        assert isinstance(wait.queue, Growth)
        wait.queue.restoring = restoring
        is_swapped = any(member.swaps and member.parked for member in waking)
        wait.queue.on_advance = functools.partial(self._advance, asker, seats) if is_swapped else None
        try:
            if self._job.uses_mps:
                from gpu_share._mps.watch import refuse_servers_room

                refuse_servers_room(self._slots.page.folder, sizes)
            return wait.queue.poll(_PATIENCE) is not None
        except NoRoomError:
            wait.leave_queue()
            if self._job.idle_after is None or not any(map(claims.is_at_work, members)):
                raise
            return False  # a sibling that works now will rest

    def _bear(self, wait: _Wait) -> None:
        waited, timeout = time.monotonic() - wait.since, self._timeout
        wait.has_waited = True
        size = mib(max(wait.sizes.values(), default=0))
        reason = wait.queue.reason if wait.queue else "other processes of the job are at work"
        if timeout is not None and waited >= timeout and waited >= self._least_timeout:
            raise NoRoomError(
                f"no room for {size} after {timeout:g} s: {reason}; see gpu-share status, or raise "
                "GPU_SHARE_RESERVE_TIMEOUT"
            )
        if waited >= _WORTH_A_WORD and not self._job.is_quiet:
            self._slots.say(f"waiting for {size}: {reason}", once_for="waiting")
        if wait.queue and wait.queue.complaint:
            self._slots.say(wait.queue.complaint, once_for="overdue")

    @property
    def _least_timeout(self) -> float:
        """A borrower, and its siblings, may have asked for more than they need. They take that back in a moment."""
        return _CORRECTING_SECONDS if any(member.base for _, member in self._slots.seats()) else 0

    def _end_wait(self) -> None:
        wait, self._wait, self._settled = self._wait, None, None
        if wait:
            wait.leave_queue()
            if wait.has_waited:
                self._slots.count_wait(time.monotonic() - wait.since)

    def _give_back(self, seats: Sequence[Seat]) -> float:
        """Have the job leave the card if it should, or else settle. Returns the seconds until the next round."""
        parking = self._parking = self._parking or Parking(self._slots, list(self._terms.sizes))
        parking.prepare(seats)
        if self._is_asked_to_park(parking, seats) or parking.is_released(seats):
            parking.begin(seats)
            if parking.is_under_way(seats):
                return _BRISK
        pause = self._settle(seats, is_parkable=parking.is_possible(seats))
        return _BRISK if parking.is_probing else pause

    def _is_asked_to_park(self, parking: Parking, seats: Sequence[Seat]) -> bool:
        """Whether a waiter still needs the job to leave, and it can. A request is kept until the probe has ended."""
        if not self._is_wanted_parked or parking.is_probing:
            return False
        self._is_wanted_parked, self._settled = False, None
        return self._open_lease().is_asked_to_park() and parking.is_possible(seats)

    def _settle(self, seats: Sequence[Seat], *, is_parkable: bool) -> float:
        """Make the ledger say what the members now claim. Returns the seconds until that may change by itself."""
        members, terms, lease = [member for _, member in seats], self._terms, self._open_lease()
        started = list(filter(claims.is_started, members))
        keeps_for = self._keeps_for(is_on_a_card=bool(started))
        sizes = terms.sizes if keeps_for > 0 else claims.sizes(members, terms)
        state = State.WORKING if keeps_for > 0 else claims.state(members)
        idle_since = max((member.idle_since for member in started), default=0) / 1e9
        cap = claims.sizes(members, terms, started) if started else terms.sizes
        keeps = claims.keeps(members, terms)
        bursts = Bursts(terms.sizes, terms.limits) if keeps_for > 0 else claims.bursts(members, terms)
        has_borrowed = not claims.covers({**sizes, **bursts.request}, sizes)
        overdue = self._repayment.review(lease, seats, has_borrowed=has_borrowed, waits=bool(self._wait))
        standing = sizes, state, idle_since, is_parkable, terms, cap, bursts, overdue, keeps
        # Nested jobs keep the lease from shrinking for as long as they last.
        if standing != self._settled or not claims.covers(sizes, self._held):
            lease.settle(
                sizes,
                state=state.name.lower(),
                idle_since=idle_since,
                parkable=is_parkable,
                cap=cap,
                bursts=bursts,
                overdue=overdue,
                keeps=keeps,
            )
            self._settled, self._held, self._has_given_back = standing, lease.sizes, True
        return keeps_for if keeps_for > 0 else self._repayment.pause

    def _keeps_for(self, *, is_on_a_card: bool) -> float:
        """For how long a job that has no member on a card still keeps what it was admitted with."""
        if is_on_a_card:
            self._last_on_a_card = time.monotonic()
            return 0
        idle_after = self._job.idle_after
        return _CALM if idle_after is None else self._last_on_a_card + idle_after - time.monotonic()

    def _can_restore(self, seats: Sequence[Seat]) -> bool:
        sizes = claims.to_restore([member for _, member in seats], self._terms)
        free = {card.uuid: memory.free for card in _devices.everything() if (memory := _devices.memory(card))}
        return claims.covers(free, sizes)

    def _do_without_ledger(self, error: GpuShareError | OSError) -> float:
        """Refuse those that wait on a ledger that stays broken. Under STRICT=false they go on, if the card has room."""
        if isinstance(error, BusyError):  # a long line on a busy machine is no fault
            if self._last_locked not in (0, error.last_locked):
                self._last_sound = time.monotonic()
            self._last_locked = error.last_locked
        asking = [seat for seat in self._slots.seats() if claims.is_asking(seat.member)]
        if asking and time.monotonic() - self._last_sound >= min(_BROKEN_FOR, self._timeout or _BROKEN_FOR):
            is_lenient = self._slots.page.limits.lenient
            outcome = "goes on, and other jobs may run short" if is_lenient else "gets no more GPU memory"
            self._slots.say(
                f"the job cannot reserve what it needs ({error}), so it {outcome}", once_for="ledger"
            )
            self._slots.answer(asking, granted=is_lenient and self._can_restore(asking))
            with contextlib.suppress(LedgerError, OSError):
                self._end_wait()
        return _BRISK if asking else _CALM
