"""The folder beside the database in which each job keeps its record up to date.

    ID.json     the record. Whoever watches the job holds a lock on it
    ID.exit     "STATUS PEAK_KIB", written by the guard as a program that has capped itself exits

Nothing here raises for a full disk or a missing folder, except `begin`.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpu_share._history import cancelling
from gpu_share._history import record as records
from gpu_share._history.record import HistoryError, JobRecord
from gpu_share._history.tally import Tally
from gpu_share._os import proc
from gpu_share._os.descriptors import out_of_the_way, try_lock, write
from gpu_share._page.folder import MEMBERS
from gpu_share._sizes import KIB

if sys.platform != "win32":
    import fcntl

#: What is kept for as long as the database cannot take it.
MOST_WAITING = 10_000
_BEING_WRITTEN_SECONDS = 60


class _Place(NamedTuple):
    """Where a job runs: the kernel's boot ID, the PID namespace and the host's name."""

    boot: str = ""
    namespace: str = ""
    host: str = ""

    @classmethod
    def read(cls, text: object) -> "_Place":
        return cls(*str(text).split("/", 2))


class OpenRecord:
    """The record of a job that runs. While `descriptor` is open anywhere, the job does not count as lost."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor

    @property
    def exit_file(self) -> str:
        return _exit_file(self.path)

    def note(self, **news: Any) -> JobRecord | None:
        """Add to the record, and return it. It is opened by name, as a program may have closed our descriptor."""
        with contextlib.suppress(OSError, ValueError, HistoryError), open(self.path, "r+b", 0) as file:
            old = records.decode(file.read())
            if (new := old.merged(news)) != old:
                write(file.fileno(), records.encode(new))
            return _with_exit(new, self.path)
        return None

    def try_to_hold(self) -> None:
        """Take over the lock of a launcher or a first process that has ended."""
        with contextlib.suppress(OSError):
            self.descriptor = os.open(self.path, os.O_RDONLY)
            if not try_lock(self.descriptor):
                self.close()

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def folder_of(history: Path) -> Path:
    return history.with_name(f"{history.name}.pending")


def history_of(record: OpenRecord) -> Path:
    return Path(os.path.dirname(record.path).removesuffix(".pending"))


def begin(history: Path, record: JobRecord) -> OpenRecord:
    """Raises OSError."""
    folder = folder_of(history)
    if not os.path.isdir(folder):
        if (
            history.exists() and not history.is_file()
        ):  # such as /dev/null: nobody could ever read the records
            raise OSError("it is not a regular file; name one in GPU_SHARE_HISTORY, or write off")
        # sudo may keep HOME, whose owner could then no longer write there.
        existing = next(parent for parent in folder.parents if parent.exists()).stat()
        if os.geteuid() == 0 and existing.st_uid and Path.home() in folder.parents:
            raise PermissionError(f"{Path.home()} is another user's home")
        os.makedirs(folder, 0o700, exist_ok=True)
    if not _is_ours(folder):
        raise PermissionError(f"{folder} is another user's")
    path = os.path.join(folder, f"{record.id}.json")
    opened = OpenRecord(path, out_of_the_way(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)))
    try:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks; the root tells then
            fcntl.flock(opened.descriptor, fcntl.LOCK_EX)
        write(opened.descriptor, records.encode(record._replace(place="/".join(_place()))))
    except OSError:
        opened.close()
        remove(path)
        raise
    return opened


def waiting(history: Path) -> list[str]:
    """The paths of the records. Another user could have put anything in theirs, so that is not read."""
    folder = folder_of(history)
    try:
        names = os.listdir(folder) if _is_ours(folder) else []
    except OSError:
        return []
    return [os.path.join(folder, name) for name in names if name.endswith(".json")]


def released(paths: list[str]) -> list[str]:
    """Those that nobody holds. This is much quicker than to read the records of the jobs that run."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found += [] if _is_held(file.fileno()) else [path]
    return found


def read(paths: list[str]) -> Iterator[tuple[str, JobRecord, bool]]:
    """Each record with its path, and whether its job still runs. Damaged ones are removed."""
    for path in paths:
        with contextlib.suppress(OSError, HistoryError), open(path, "rb") as file:
            is_held = _is_held(file.fileno())  # asked first: what is read after a release is final
            try:
                record = records.decode(file.read())
            except ValueError:
                if not is_held and time.time() - os.fstat(file.fileno()).st_mtime > _BEING_WRITTEN_SECONDS:
                    remove(path)
                continue
            is_here = _Place.read(record.place)[:2] == _place()[:2]
            live = is_held or bool(is_here and record.root and proc.is_running(record.root))
            if not live:
                file.seek(0)  # its first process may have written and ended just now
                with contextlib.suppress(ValueError):
                    record = records.decode(file.read())
            record = _with_exit(_with_page(record) if is_here else record, path).explained()
            if not live and _may_run_elsewhere(record, os.fstat(file.fileno()).st_mtime):
                host = _Place.read(record.place).host or "another machine"
                live = True
                record = record._replace(reason=record.reason or f"only {host} can tell if it still runs")
            yield path, record, live


def remove(path: str) -> None:
    for name in (_exit_file(path), path):
        with contextlib.suppress(OSError):
            os.unlink(name)


def shed(history: Path) -> None:
    """Keep the folder within its bound by dropping the oldest."""
    if len(paths := waiting(history)) > MOST_WAITING:
        with contextlib.suppress(OSError):  # another process is at it too
            for path in sorted(paths, key=os.path.getmtime)[:-MOST_WAITING]:
                remove(path)


def boot_id() -> str:
    """What tells this machine, since its last start, from all others. Its containers share it."""
    return proc.read("/proc/sys/kernel/random/boot_id").decode().strip()


def _may_run_elsewhere(record: JobRecord, written: float) -> bool:
    """Whether a job whose record nobody seems to hold may still run on another machine.

    On GPFS and Lustre a `flock` can be local to its node, so a free lock proves nothing about other nodes.
    """
    there, here = _Place.read(record.place), _place()
    if there.boot == here.boot:
        return False
    if record.ended:  # the exit status may be yet to come
        is_recent = time.time() - written < _BEING_WRITTEN_SECONDS
        return is_recent and record.status is None and not record.verdict
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    was_ended_by_our_reboot = there.host in ("", here.host) and written < booted
    return not was_ended_by_our_reboot


def _with_page(record: JobRecord) -> JobRecord:
    """The page of a job that runs, or has been killed, is newer than its record."""
    if record.page and not record.ended:
        with contextlib.suppress(OSError), open(os.path.join(record.page, MEMBERS), "rb") as file:
            tally = Tally()
            tally.look(file.fileno())
            return record.merged(tally.news() | cancelling.news(record.page))
    return record


def _with_exit(record: JobRecord, path: str) -> JobRecord:
    with contextlib.suppress(OSError, ValueError), open(_exit_file(path), "rb") as file:
        status, peak = map(int, file.read(64).split())
        ended = os.fstat(file.fileno()).st_mtime
        return record.merged({"status": status, "host_peak": peak * KIB, "ended": ended})
    return record


def _exit_file(path: str) -> str:
    return f"{path.removesuffix('.json')}.exit"


def _is_ours(folder: Path) -> bool:
    return os.stat(folder).st_uid == os.geteuid()


def _is_held(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@functools.cache
def _place() -> _Place:
    return _Place(boot_id(), str(proc.namespace()), os.uname().nodename)
