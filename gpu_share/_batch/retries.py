"""When a larger cap would not help a job that ran out of memory."""

import contextlib
import os

from gpu_share._batch.executor import Attempt, Ending
from gpu_share._runtime.diagnosis import OWN_LIMIT
from gpu_share._sizes import KIB

_TAIL = 16 * KIB


def in_vain(attempt: Attempt, ending: Ending) -> str | None:
    """Why a failed attempt is not run again, if that is a limit which is not the batch's to raise."""
    if ending.refused_by and ending.refused_by[0] == attempt.refused_at:
        return f"a larger cap would not help, since it is held by {ending.refused_by[1]}"
    if OWN_LIMIT.strip().encode() in _last_error(attempt):
        return "a larger cap would not help, since the program sets a lower limit itself; raise that"
    return None


def _last_error(attempt: Attempt) -> bytes:
    """The last line of ours in the log. An adapter adds its diagnosis to the framework's error."""
    with contextlib.suppress(OSError), attempt.log.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL))
        return file.read(_TAIL).rpartition(b"gpu-share: ")[2]
    return b""
