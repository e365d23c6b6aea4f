"""A mark that every descendant of a job inherits, so that one whose parent has gone is still known as ours.

The mark is a huge random value of RLIMIT_LOCKS, which Linux has ignored since 2.4.25. Unlike a variable or
an open file it survives fork, exec, setsid, a cleared environment and closed descriptors. The hard limit
holds the outermost job's mark and the soft limit the innermost's, which must therefore be the lower.
"""

import os
import resource

_RLIMIT_LOCKS = 10  # on every architecture; `resource` has no name for it
_INNER, _OUTER = 1 << 60, 1 << 61
NONE = 0


def mark_this_process() -> int:
    """Give this process a new mark and return it, or NONE where the limit is not ours to change."""
    number = int.from_bytes(os.urandom(7), "big")
    try:
        hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
        if hard == resource.RLIM_INFINITY:
            mark = hard = _OUTER + number
        else:
            mark = _INNER + number
        resource.setrlimit(_RLIMIT_LOCKS, (mark, hard))
    except (OSError, ValueError, OverflowError):
        return NONE
    return mark


def carries(pid: int, mark: int) -> bool:
    """Whether a process has the mark."""
    try:
        return mark != NONE and mark in resource.prlimit(pid, _RLIMIT_LOCKS)
    except OSError:  # gone, or another user's
        return False
