"""The history: a record of every job, and the caps that are learned from them.

A job writes only a small file of its own (`spool`), so it loads no SQLite and waits for no lock or disk.
Whoever reads the history first moves those files into the database (`store`), and so does a job now and then.
"""

import os
from pathlib import Path

from gpu_share._history.record import OUTCOMES, Counters, HistoryError, JobRecord

__all__ = ["OUTCOMES", "Counters", "HistoryError", "JobRecord", "counters", "location"]


def counters(path: Path) -> list[Counters]:
    """See `queries`, which a job has no need to load."""
    from gpu_share._history import queries

    return queries.counters(path)


def location(setting: Path | str | None) -> Path | None:
    """The history's file by the value of HISTORY; None if it is off."""
    if setting is not None:
        return setting if isinstance(setting, Path) else None
    state = os.environ.get("XDG_STATE_HOME", "")
    folder = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return Path(os.path.abspath(folder), "gpu-share", "history.db")
