"""The shares of an xdist run as seats: locks on one file, which end with the process that holds them.

A worker sits in its own seat while it runs a test. One that needs more takes the turn, which keeps the others from
starting new tests, and gathers seats as they fall empty. Whoever blocks here holds no seat, so nobody waits in a ring.
"""

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Iterator

# A seat's bytes say what its worker still holds on the card between tests.
_KEPT = struct.Struct("=Q")
_TURN = -1
_PAUSE_SECONDS = 0.02


class Seats:
    """One worker's access. These are POSIX locks, so a test's forked children hold none."""

    def __init__(self, path: str, own: int) -> None:
        self._descriptor, self.own = os.open(path, os.O_RDWR), own
        self.taken: set[int] = set()

    def sit(self) -> None:
        """Take our own seat, once it is not lent and nobody is gathering."""
        with self.turn():
            pass
        self._lock(self.own, fcntl.LOCK_EX)
        self.taken.add(self.own)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self._lock(_TURN, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock(_TURN, fcntl.LOCK_UN)

    def gather(self, wanted: list[int]) -> Iterator[int]:
        """Take each of these seats as it falls empty, for as long as the caller goes on. Needs the turn."""
        while missing := [seat for seat in wanted if seat not in self.taken]:
            if (seat := next(filter(self._try, missing), None)) is None:
                time.sleep(_PAUSE_SECONDS)
            else:
                self.taken.add(seat)
                yield seat

    def kept(self, seat: int) -> int:
        """What the worker of a seat that we have taken holds."""
        data = os.pread(self._descriptor, _KEPT.size, _offset(seat))
        return int(_KEPT.unpack(data.ljust(_KEPT.size, b"\0"))[0])

    def leave(self, kept: int) -> None:
        """Give up every seat, and say what we still hold."""
        os.pwrite(self._descriptor, _KEPT.pack(kept), _offset(self.own))
        while self.taken:
            self._lock(self.taken.pop(), fcntl.LOCK_UN)

    def _try(self, seat: int) -> bool:
        try:
            self._lock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _lock(self, seat: int, how: int) -> None:
        fcntl.lockf(self._descriptor, how, _KEPT.size, _offset(seat))


def _offset(seat: int) -> int:
    return (seat - _TURN) * _KEPT.size
