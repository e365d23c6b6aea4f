"""The mark that `cancel` leaves on a job's page. A status cannot tell: the job may handle the signal, or be killed."""

import contextlib
import os

from gpu_share._os.files import put

_MARK = "cancelled"


def mark(page: str) -> None:
    with contextlib.suppress(OSError):  # it has just ended
        put(os.path.join(page, _MARK), b"", 0o644)


def is_marked(page: str) -> bool:
    return os.path.exists(os.path.join(page, _MARK))


def news(page: str) -> dict[str, str]:
    """Fields of a `JobRecord`."""
    return {"verdict": "interrupted", "reason": "ended by gpu-share cancel"} if is_marked(page) else {}
