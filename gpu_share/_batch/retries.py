"""When a larger cap would not help a job that ran out of memory."""

import contextlib
import os
import re

from gpu_share._batch.executor import Attempt, AttemptEnding
from gpu_share._inprocess.diagnosis import OWN_LIMIT
from gpu_share._sizes import KIB

_TAIL = 16 * KIB
_TRACEBACK = b"Traceback (most recent call last):"
# A lack of memory has many faces: a library's error, or the end of a child process that met it.
_MAY_BE_MEMORY = re.compile(
    rb"(?i)memory|\boom\b|alloc|exhaust|gpu|cuda|cudnn|cublas|process|child|worker|status"
)


def in_vain(attempt: Attempt, ending: AttemptEnding) -> str | None:
    """Why a failed attempt is not run again, though it may have been refused memory."""
    if ending.refused_by and ending.refused_by.cap == attempt.refused_at:
        return "it is not run again, since a larger cap would not lift the limit that refused it"
    # An adapter adds its diagnosis to the framework's error.
    if OWN_LIMIT.strip().encode() in _tail(attempt).rpartition(b"gpu-share: ")[2]:
        return "it is not run again, since the program sets a lower memory limit itself; raise that one"
    if attempt.earlier_error and attempt.earlier_error == unrelated_error(attempt):
        return "it is not run again, since it ended with the same error as under the smaller cap"
    return None


def unrelated_error(attempt: Attempt) -> bytes | None:
    """The Python exception at the end of the log, if nothing in it points to memory.

    A program that searches for its batch size is refused under every cap, and may then fail for another reason.
    """
    before, found, traceback = _tail(attempt).rpartition(_TRACEBACK)
    lines = traceback.splitlines()
    error = b"\n".join(line for line in lines if line and not line.startswith((b" ", b"gpu-share: ")))
    is_chained = before.rstrip().endswith((b"another exception occurred:", b"the following exception:"))
    return error if found and not is_chained and not _MAY_BE_MEMORY.search(error) else None


def _tail(attempt: Attempt) -> bytes:
    with contextlib.suppress(OSError), attempt.log.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL))
        return file.read(_TAIL)
    return b""
