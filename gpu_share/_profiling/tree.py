"""Which processes descend from this one, and what they are called."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from gpu_share import _process

_PR_SET_CHILD_SUBREAPER = 36


class Name(NamedTuple):
    program: str  # "" for `python -c`
    python: bool


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """A process whose parent has ended becomes our child instead of init's, and so stays in the tree."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class Tree:
    """Looks only at processes that are new since the last call, which is what makes 50 calls a second cheap."""

    def __init__(self) -> None:
        self._seen = set(psutil.pids())
        self._parents: dict[int, int] = {}

    def members(self) -> dict[int, int]:
        """The parent of each descendant, as it was when that descendant was first seen."""
        present = set(psutil.pids())
        self._parents = {pid: parent for pid, parent in self._parents.items() if pid in present}
        newcomers = {pid: _parent(pid) for pid in sorted(present - self._seen)}
        self._seen = present
        own = os.getpid()
        while joined := [pid for pid, up in newcomers.items() if up == own or up in self._parents]:
            self._parents.update((pid, newcomers.pop(pid)) for pid in joined)
        return self._parents


def name(pid: int) -> Name | None:
    """None for a process that has ended or is hidden from us."""
    try:
        command = psutil.Process(pid).cmdline()
    except (psutil.Error, OSError):
        return None
    return name_of(command) if command else None


def name_of(command: list[str]) -> Name:
    return Name(_process.program_name(command), python=not _process.program_name(command[:1]))


def _parent(pid: int) -> int:
    try:
        return psutil.Process(pid).ppid()
    except (psutil.Error, OSError):
        return 0
