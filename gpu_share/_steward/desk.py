"""The steward's side of the control page: reading the members, answering them, and waiting for news."""

import contextlib
import fcntl
import os
import select
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

from gpu_share._os import proc
from gpu_share._os.descriptors import has_range_locks, try_lock
from gpu_share._page import Page, members
from gpu_share._page.bell import Bell
from gpu_share._page.members import Member

_NUMBER, _COUNT, _SUM = struct.Struct("=i"), struct.Struct("=I"), struct.Struct("=q")


class Seat(NamedTuple):
    """A living member, and the number of its slot."""

    number: int
    member: Member


class Desk:
    """It holds no lock that keeps the page, so the page's end is the job's."""

    def __init__(self, folder: str, descriptor: int) -> None:
        self.page, self._descriptor = Page(folder, descriptor), descriptor
        self._bell = Bell(self.page.outermost)
        self._rung, ringing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._exits: dict[int, list[int]] = {}
        self._said: set[object] = set()
        threading.Thread(target=self._listen, args=(self._bell.count, ringing), daemon=True).start()
        # Members start without asking only until they see this, and announce their claims before they look.
        self._put(_COUNT, members.MANAGED, 1)

    def seats(self) -> list[Seat]:
        """The living members that answer to us. A slot's words change one by one, so two readings must agree."""
        found = self.page.members()
        while list(map(_standing, found)) != list(map(_standing, again := self.page.members())):
            found = again
        owned = (Seat(*pair) for pair in enumerate(found) if has_range_locks(self._descriptor, pair[0], 1))
        return [seat for seat in owned if not seat.member.foreign]

    def job_lives(self) -> bool:
        if has_range_locks(self._descriptor, 0, members.SLOTS) or not try_lock(self._descriptor):
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False

    def answer(self, seats: Sequence[Seat], *, granted: bool) -> None:
        for number, member in seats:
            answer = member.request if granted else -member.request
            self._put(_NUMBER, members.slot_offset(number) + members.ANSWER, answer)
        self._bell.ring()

    def order_parking(self, seats: Sequence[Seat]) -> None:
        for number, member in seats:
            self._put(_NUMBER, members.slot_offset(number) + members.ORDER, member.order + 1)
        self._bell.ring()

    def count_wait(self, seconds: float) -> None:
        for offset, more in ((members.WAITS, 1), (members.WAITED, round(seconds * 1e9))):
            self._put(_SUM, offset, self._get(_SUM, offset) + more)

    def say(self, message: str, *, once_for: object = None) -> None:
        """Have a member write a line to its stderr, which is the job's. We have none."""
        if once_for in self._said:
            return
        if once_for is not None:
            self._said.add(once_for)
        count = self._get(_COUNT, members.NOTES)
        text = message.encode(errors="replace")[: members.NOTE_SIZE - 1] + b"\0"
        os.pwrite(self._descriptor, text, members.NOTE_PLACES[count % len(members.NOTE_PLACES)])
        self._put(_COUNT, members.NOTES, count + 1)
        self._bell.ring()

    def await_news(self, seconds: float, pids: set[int], others: Sequence[int]) -> list[int]:
        """Sleep until the bell rings, a process ends or one of `others` is readable. Returns those that are."""
        for pid in self._exits.keys() - pids:
            _close(self._exits.pop(pid))
        self._exits |= {pid: proc.exit_notice(pid) for pid in pids - self._exits.keys()}
        poll = select.poll()
        for descriptor in (
            self._rung,
            *others,
            *(each for notice in self._exits.values() for each in notice),
        ):
            poll.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(seconds * 1000)}
        if self._rung in ready:
            os.read(self._rung, 1 << 16)
        for notice in self._exits.values():
            if ready.intersection(notice):
                _close(notice)
        return [descriptor for descriptor in others if descriptor in ready]

    def _listen(self, count: int, pipe: int) -> None:
        while True:
            self._bell.wait(count)
            count = self._bell.count
            with contextlib.suppress(BlockingIOError):
                os.write(pipe, b".")

    def _get(self, kind: struct.Struct, offset: int) -> int:
        return int(kind.unpack(os.pread(self._descriptor, kind.size, offset))[0])

    def _put(self, kind: struct.Struct, offset: int, value: int) -> None:
        os.pwrite(self._descriptor, kind.pack(value), offset)


def _standing(member: Member) -> tuple[int, ...]:
    return member.state, member.claim, member.parked, member.request


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())
