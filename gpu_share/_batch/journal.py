"""A batch's folder: a log for each job, and the state that `--resume` reads.

The state is JSON Lines: a header with the format's version, then a line for each job as it ends. A line is
one write, so a kill loses at most the line being written, and that job runs again.

A job's latest line counts. A run without `--resume` begins with the successes of the run before it, marked
`earlier`, and strikes each out as it starts that job again. So a forgotten `--resume` loses only what was rerun.
"""

import contextlib
import errno
import json
import os
from pathlib import Path

from gpu_share._batch.joblist import ListedJob
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._job import batches
from gpu_share._log import log
from gpu_share._os.descriptors import try_lock

VERSION = 1
STATE = "state.jsonl"
PREVIOUS = "state.previous.jsonl"

_FORMAT = "gpu-share batch"
_LONGEST_LINE = 4096
# A log may repeat its command's arguments, and a job's key would confirm a guess at them.
_PRIVATE = 0o600


class Journal:
    """Holds the folder against other batches until closed."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self.folder = folder.absolute()
        self._resume = resume
        self._carried: set[str] = set()
        self._open = contextlib.ExitStack()
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if not _lock(self._descriptor(".batch.lock")):
                raise SettingsError(_why_taken(folder))
            #: The keys of the jobs to skip.
            self.succeeded = self._begin()
        except OSError as error:
            self.close()
            raise SettingsError(
                f"cannot keep logs in {folder}: {error.strerror}; name a writable folder with --logs"
            ) from None
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            os.fsync(self._state)
        self.close()

    def close(self) -> None:
        """Let go of the files."""
        self._open.close()

    def log_of(self, job: ListedJob) -> Path:
        """Named by line and command, so that an edited list overwrites no other job's log."""
        return self.folder / f"{job.line:05}-{job.key[:8]}.log"

    def starting(self, job: ListedJob) -> None:
        """Give the job a new log. From here on, it may have overwritten what an earlier run of it made."""
        if job.key in self._carried:
            self.record(job, None, 0)
        path = self.log_of(job)
        with contextlib.suppress(OSError):
            path.replace(path.with_suffix(".previous"))
        with contextlib.suppress(OSError):  # the job's start will meet the same error, and report it
            path.touch(_PRIVATE)

    def record(self, job: ListedJob, status: int | None, seconds: float) -> None:
        """Remember how a job ended."""
        try:
            self._append({"job": job.key, "line": job.line, "status": status, "seconds": round(seconds, 3)})
        except OSError as error:
            raise GpuShareError(
                f"cannot write to {self.folder / STATE}: {error.strerror}; make room, then use --resume"
            ) from None

    def _descriptor(self, name: str, mode: int = 0o666) -> int:
        descriptor = os.open(self.folder / name, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, mode)
        self._open.callback(os.close, descriptor)
        return descriptor

    def _begin(self) -> set[str]:
        path = self.folder / STATE
        earlier = path.is_file() and path.stat().st_size > 0
        if earlier:
            _refuse_if_foreign(path)
        succeeded = to_skip(self.folder) if self._resume else set()
        if earlier and not self._resume:
            with contextlib.suppress(SettingsError):  # a later version's
                self._carried = set(_successes(path)[0])
            path.replace(self.folder / PREVIOUS)
        elif self._resume and not earlier:
            log.info("nothing to resume in %s; running every job", self.folder)
        self._state = self._descriptor(STATE, _PRIVATE)
        size = os.fstat(self._state).st_size
        if not size:
            carried = ({"job": key, "status": 0, "earlier": True} for key in sorted(self._carried))
            self._append({"format": _FORMAT, "version": VERSION}, *carried)
        elif os.pread(self._state, 1, size - 1) != b"\n":
            os.write(self._state, b"\n")
        return succeeded

    def _append(self, *entries: dict[str, object]) -> None:
        data = "".join(f"{json.dumps(entry)}\n" for entry in entries).encode()
        if os.write(self._state, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _why_taken(folder: Path) -> str:
    """Waiting for a paused batch would never end."""
    for _, state in batches.read_all():
        if state.logs == os.path.realpath(folder) and state.activity == "paused":
            return (
                f"the batch that is using {folder} is paused; let it go on with "
                f"`gpu-share set {state.id[:8]} --jobs N`, where N is how many jobs may run at once"
            )
    return f"another batch is using {folder}; wait for it, or give other --logs"


def to_skip(folder: Path) -> set[str]:
    """The keys of the jobs that `--resume` would skip. Nothing is written."""
    path = folder / STATE
    try:
        return read_state(path) | _still_carried(path) if path.is_file() and path.stat().st_size else set()
    except OSError as error:
        raise SettingsError(
            f"cannot read {path}: {error.strerror}; name the right folder with --logs"
        ) from None


def read_state(path: Path) -> set[str]:
    """The keys of the jobs that succeeded in the last run, or in those that it resumed."""
    found, damaged = _successes(path)
    if damaged:
        log.warning("%s has damaged lines (%d); their jobs run again", path, damaged)
    return {key for key, is_carried in found.items() if not is_carried}


def _still_carried(path: Path) -> set[str]:
    if keys := {key for key, is_carried in _successes(path)[0].items() if is_carried}:
        log.info(
            "also skipping %d that succeeded in an earlier run, and that the last run did not reach",
            len(keys),
        )
    return keys


def _successes(path: Path) -> tuple[dict[str, bool], int]:
    """The jobs that succeeded, each with whether it was carried over; and the number of damaged lines."""
    latest, damaged = {}, 0
    with path.open("rb") as file:
        _check_header(_entry(file.readline(_LONGEST_LINE)), path)
        while line := file.readline(_LONGEST_LINE):
            entry = _entry(line)
            if isinstance(key := entry.get("job"), str) and "status" in entry:
                latest[key] = entry["status"], "earlier" in entry
            elif line.strip():
                damaged += 1
    return {key: old for key, (status, old) in latest.items() if status == 0 and type(status) is int}, damaged


def _entry(line: bytes) -> dict[str, object]:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _refuse_if_foreign(path: Path) -> None:
    """Another program's file of that name must not be set aside, and overwritten by the batch after."""
    with path.open("rb") as file:
        if _entry(file.readline(_LONGEST_LINE)).get("format") != _FORMAT:
            raise SettingsError(f"{path} is not the state of a batch; move it, or give other --logs")


def _check_header(header: dict[str, object], path: Path) -> None:
    version = header.get("version")
    if header.get("format") != _FORMAT or not isinstance(version, int):
        raise SettingsError(
            f"{path} is not the state of a batch; name the right folder with --logs, or drop --resume"
        )
    if version > VERSION:
        raise SettingsError(
            f"{path} has format {version}, and this gpu-share reads format {VERSION}; "
            "upgrade gpu-share, or drop --resume"
        )


def _lock(descriptor: int) -> bool:
    try:
        return try_lock(descriptor)
    except OSError as error:
        # Some cluster file systems are mounted without locks, and are where batches keep their logs.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True
