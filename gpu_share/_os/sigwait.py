"""Waiting for a signal, and learning who sent it."""

import ctypes
import struct
from collections.abc import Iterable
from typing import NamedTuple

_SIZE = 128  # of both sigset_t and siginfo_t
_INFO = struct.Struct("i4xi0Pi")


class Received(NamedTuple):
    number: int
    code: int
    sender: int


class Waiter:
    """`signal.sigtimedwait` returns uninitialised memory if the process was stopped until after its time-out."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._libc, self._set = ctypes.CDLL(None), ctypes.create_string_buffer(_SIZE)
        for number in numbers:
            self._libc.sigaddset(self._set, number)

    def wait(self, seconds: float) -> Received | None:
        """One of the signals, which must be blocked. None if the time is up, or the wait was interrupted."""
        info = ctypes.create_string_buffer(_SIZE)
        time_out = struct.pack("ll", int(seconds), int(seconds % 1 * 1e9))
        return (
            Received(*_INFO.unpack_from(info))
            if self._libc.sigtimedwait(self._set, info, time_out) > 0
            else None
        )
