"""A running batch as other commands reach it: a folder beside those of the user's jobs.

The batch locks the folder as a sign of life, and keeps its state there. `set` and `cancel` put an order into it.
The batch obeys, writes its new state, and then removes the order, which is the answer. Only its owner can write there.
"""

import contextlib
import json
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from gpu_share._os.descriptors import share_lock
from gpu_share._os.files import put
from gpu_share._page import folder

_STATE, _ORDER = "batch.json", ".order"
_LONGEST_FILE = 1 << 20

_Record = TypeVar("_Record", "BatchState", "Order")


class BatchState(NamedTuple):
    """A batch at one moment. `done` counts the jobs that have succeeded, those that `--resume` skips included."""

    id: str
    label: str
    #: The file that lists its jobs.
    source: str
    ledger: str
    #: The batch's process, as `proc.identity` spells it, and the PID namespace in which that holds.
    process: str
    namespace: str
    since: float
    #: running, paused, finishing (it starts no more jobs) or stopping.
    activity: str = "running"
    width: int = 0
    priority: int = 0
    running: int = 0
    waiting: int = 0
    done: int = 0
    failed: int = 0
    seconds_left: int | None = None
    #: The IDs of its jobs that run or wait for room, and of those among them whose line gives a priority.
    jobs: Sequence[str] = ()
    with_own_priority: Sequence[str] = ()
    #: Its folder of logs, as `os.path.realpath` spells it.
    logs: str = ""
    #: The job that waits for room, and its line without secrets. It has no process yet that could show the line.
    next_job: str = ""
    next_line: str = ""


class Order(NamedTuple):
    """What is None stays as it is."""

    width: int | None = None
    priority: int | None = None
    #: Stop the batch, with so many seconds between SIGTERM and SIGKILL.
    grace: float | None = None


class BatchFolder:
    """The batch's side. Raises OSError if no folder can be made."""

    def __init__(self, batch_id: str, environ: Mapping[str, str] = os.environ) -> None:
        self._path = folder.make(batch_id, "", {folder.MEMBERS: b""}, {}, environ)
        self._lock = self._take_lock()
        self._published: BatchState | None = None
        self._taken: set[str] = set()

    def _take_lock(self) -> int:
        descriptor = os.open(os.path.join(self._path, folder.MEMBERS), os.O_RDONLY)
        share_lock(descriptor)
        return descriptor

    def take_orders(self) -> list[Order]:
        """Those that have come, oldest first. `publish` answers them."""
        names = []
        with contextlib.suppress(OSError):
            if not os.fstat(self._lock).st_nlink:  # systemd empties /dev/shm when its user logs out
                folder.fill(self._path, {folder.MEMBERS: b""})
                removed, self._lock, self._published = self._lock, self._take_lock(), None
                os.close(removed)
            names = sorted(name for name in os.listdir(self._path) if name.endswith(_ORDER))
        paths = [path for name in names if (path := os.path.join(self._path, name)) not in self._taken]
        self._taken.update(paths)
        return [order for path in paths if (order := _read(path, Order))]

    def publish(self, state: BatchState) -> None:
        """No fault here stops the batch."""
        with contextlib.suppress(OSError):
            if state != self._published:
                put(os.path.join(self._path, _STATE), json.dumps(state._asdict()).encode(), 0o600)
                self._published = state
        while self._taken:
            with contextlib.suppress(OSError):
                os.unlink(self._taken.pop())

    def close(self) -> None:
        folder.remove(self._path)
        os.close(self._lock)


def read_all(environ: Mapping[str, str] = os.environ) -> Iterator[tuple[str, BatchState]]:
    """The folder and the state of each of this user's batches; for root, of every user's."""
    return ((path, state) for path in folder.all_jobs(environ) if (state := read(path)))


def read(path: str) -> BatchState | None:
    """None for a batch that has ended, and for a folder that is a job's."""
    state = _read(os.path.join(path, _STATE), BatchState)
    return state if state and _is_plain(os.path.join(path, folder.MEMBERS)) and folder.is_held(path) else None


def send(path: str, order: Order) -> str:
    """The order's file, which is there until the batch has obeyed. Raises OSError."""
    file = os.path.join(path, f"{time.time_ns():020}-{os.urandom(4).hex()}{_ORDER}")
    put(file, json.dumps(order._asdict()).encode(), 0o600)
    return file


def _read(path: str, kind: type[_Record]) -> _Record | None:
    """Root reads what other users wrote, and another release may have other fields."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if _is_plain(path):
            with open(path, "rb") as file:
                found = json.loads(file.read(_LONGEST_FILE))
            if all(_is_a(found[name], wanted) for name, wanted in kind.__annotations__.items()):
                return kind(*(found[name] for name in kind._fields))
    return None


def _is_a(value: object, wanted: Any) -> bool:
    if wanted == Sequence[str]:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return isinstance(value, wanted)


def _is_plain(path: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except OSError:
        return False
