"""The database: its format, moving the spool's records into it, and its bounds.

It uses a rollback journal, which unlike a write-ahead log works in a home folder on NFS.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_share._history import commands, nodes, runs, spool
from gpu_share._history.record import HistoryError, JobRecord, damaged
from gpu_share._log import log
from gpu_share._sizes import MIB

VERSION = 2
MOST_RECORDS = 1_000_000
LARGEST = 512 * MIB

_APPLICATION = int.from_bytes(b"GPUh", "big")
_COUNTED = ("refusals", "waits", "wakes", "held_back_seconds")
_PRUNED_AT_ONCE = 1000
_FORMAT_1 = (
    """CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, program TEXT NOT NULL, label TEXT NOT NULL,
        command TEXT, cards TEXT, started REAL NOT NULL, outcome TEXT NOT NULL, status INTEGER, reason TEXT,
        cap INTEGER, cap_source TEXT, peak INTEGER, needed INTEGER, host_peak INTEGER,
        waited_seconds REAL, run_seconds REAL, parked_seconds REAL,
        refusals INTEGER, waits INTEGER, wakes INTEGER, escapes TEXT)""",
    # Each index holds all that its queries read, so neither touches the table for a record that it passes over.
    "CREATE INDEX by_time ON jobs (started, outcome, program, label)",
    """CREATE INDEX by_program ON jobs (
        program, outcome, started, label, peak, needed, run_seconds, waited_seconds, refusals)""",
    # These two outlast the jobs' records.
    """CREATE TABLE counters (
        label TEXT, card TEXT, refusals INTEGER, waits INTEGER, wakes INTEGER, PRIMARY KEY (label, card))""",
    """CREATE TABLE runs (
        key TEXT, label TEXT, ended REAL, job_needed INTEGER, job_cap INTEGER,
        process_needed INTEGER, process_cap INTEGER, ending TEXT)""",
    "CREATE INDEX by_key ON runs (key, label, ended)",
    f"PRAGMA application_id = {_APPLICATION}",
    "PRAGMA user_version = 1",
)
_TO_FORMAT_2 = (
    "ALTER TABLE runs ADD COLUMN job TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN digest TEXT NOT NULL DEFAULT ''",
    f"ALTER TABLE runs ADD COLUMN role TEXT NOT NULL DEFAULT '{runs.USER}'",
    "ALTER TABLE jobs ADD COLUMN held_back_seconds REAL NOT NULL DEFAULT 0",
    "ALTER TABLE jobs ADD COLUMN log TEXT",
    "ALTER TABLE jobs ADD COLUMN program_caps TEXT",
    "ALTER TABLE counters ADD COLUMN held_back_seconds REAL NOT NULL DEFAULT 0",
    # It outlasts the jobs' records too.
    "CREATE TABLE outcomes (label TEXT, outcome TEXT, jobs INTEGER, PRIMARY KEY (label, outcome))",
    """INSERT INTO outcomes SELECT label, outcome, count(*) FROM jobs WHERE outcome != 'running'
        GROUP BY label, outcome ORDER BY min(number)""",
    "PRAGMA user_version = 2",
)


@contextlib.contextmanager
def reading(path: Path, patience: float = 10, *, with_running: bool = True) -> Iterator[sqlite3.Connection]:
    """The database with the spool moved in, or an empty one if there is no history yet. Raises HistoryError."""
    pending = spool.waiting(path) if with_running else spool.released(spool.waiting(path))
    with _opened(path if pending or os.path.lexists(path) else None, patience) as database:
        try:
            fold(database, pending)
        except sqlite3.OperationalError as error:  # full, locked or read-only: what is there can be read
            log.warning("the newest jobs are missing from %s: %s", path, error)
        yield database


def tidy(path: Path) -> None:
    """For a job, which neither waits nor fails for this."""
    try:
        with _opened(path, 0) as database:
            fold(database, spool.waiting(path))
    except HistoryError as error:
        log.debug("%s", error)
        spool.shed(path)


def fold(database: sqlite3.Connection, pending: list[str]) -> None:
    """A file goes only after the commit, and one that is met twice counts once."""
    if not pending:
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        found = sorted(spool.read(pending), key=lambda each: each[0])
        for _, record, live in found:
            with contextlib.suppress(
                TypeError, ValueError, AttributeError, OverflowError, sqlite3.IntegrityError
            ):
                add(database, record, live=live)  # or it was damaged, in a way that left it JSON
        _prune(database)
    for path, _, live in found:
        if not live:
            spool.remove(path)


def add(database: sqlite3.Connection, record: JobRecord, *, live: bool) -> None:
    """Insert a record or bring it up to date."""
    row = _row(record, live=live)
    old = database.execute("SELECT * FROM jobs WHERE id = ?", [record.id]).fetchone()
    if old and old["outcome"] != "running":
        return
    row |= {name: max(row[name], old[name]) for name in _COUNTED if old}
    if old and all(old[name] == value for name, value in row.items()):
        return
    database.execute(
        f"INSERT OR REPLACE INTO jobs (number, {', '.join(row)}) VALUES (?{', ?' * len(row)})",
        [old["number"] if old else None, *row.values()],
    )
    more = [row[name] - (old[name] if old else 0) for name in _COUNTED]
    if any(more):
        database.execute(
            "INSERT INTO counters VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (label, card) DO UPDATE SET "
            + ", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTED),
            [row["label"], next(iter(record.cards), ""), *more],
        )
    if not live:
        database.execute(
            "INSERT INTO outcomes VALUES (?, ?, 1) ON CONFLICT (label, outcome) DO UPDATE SET jobs = jobs + 1",
            [row["label"], row["outcome"]],
        )
        runs.add(database, record, row["outcome"])


def _row(record: JobRecord, *, live: bool) -> dict[str, Any]:
    same = (
        "id",
        "command",
        "started",
        "status",
        "peak",
        "needed",
        "host_peak",
        "refusals",
        "wakes",
    )
    caps = {name: cap or None for name, (_, cap, _) in record.users.items()}
    has_length = record.ended and record.ended > record.started and not live
    return {
        **{name: getattr(record, name) for name in same},
        "program": record.program if live else runs.program(record),
        "label": record.label or commands.default_label(record.program, record.command),
        "cards": ",".join(record.cards),
        "outcome": record.outcome(live=live),
        "reason": record.reason or None,
        "cap": record.cap or record.process_cap,
        "cap_source": record.cap_source or None,
        "waited_seconds": round(record.queued + record.waited, 3),
        "run_seconds": round((record.ended or 0) - record.started, 3) if has_length else None,
        "parked_seconds": round(record.parked, 3),
        "held_back_seconds": round(record.held_back, 3),
        "waits": record.waits + bool(record.queued),
        "escapes": json.dumps(record.escapes) if record.escapes else None,
        "log": record.log or None,
        "program_caps": json.dumps(caps) if any(caps.values()) else None,
    }


def _prune(database: sqlite3.Connection) -> None:
    """The oldest go, but for jobs that still run, which would be counted anew. Their pages are used again."""
    oldest = "SELECT number FROM jobs WHERE outcome != 'running'"
    newest = "(SELECT max(number) FROM jobs)"
    database.execute(
        f"DELETE FROM jobs WHERE number IN ({oldest} AND number <= {newest} - ?)", [MOST_RECORDS]
    )
    database.execute("DELETE FROM runs WHERE rowid <= (SELECT max(rowid) FROM runs) - ?", [MOST_RECORDS])
    while _size(database) > LARGEST:
        query = f"DELETE FROM jobs WHERE number IN ({oldest} ORDER BY number LIMIT ?)"
        if not database.execute(query, [_PRUNED_AT_ONCE]).rowcount:
            break


def _size(database: sqlite3.Connection) -> int:
    used = _pragma(database, "page_count") - _pragma(database, "freelist_count")
    return used * _pragma(database, "page_size")


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


@contextlib.contextmanager
def _opened(path: Path | None, patience: float) -> Iterator[sqlite3.Connection]:
    cure = "name another file in GPU_SHARE_HISTORY"
    try:
        if path and not os.path.exists(path):  # SQLite would let everyone read it. Its journal gets this mode
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        if path and not os.path.isfile(path):
            raise HistoryError(f"the history {path} is not a regular file; {cure}, or write off")
        with (
            nodes.one_at_a_time(path, patience) if path else contextlib.nullcontext(),
            contextlib.closing(
                sqlite3.connect(path or ":memory:", timeout=patience, isolation_level=None)
            ) as database,
        ):
            database.row_factory = sqlite3.Row
            _check_format(database, path)
            with _in_this_format(database) as upgraded:
                yield upgraded
    except (OSError, sqlite3.OperationalError) as error:
        raise HistoryError(f"the history {path} cannot be used: {error}; mend that, or {cure}") from None
    except sqlite3.Error as error:
        raise damaged(path, error) from None


def _check_format(database: sqlite3.Connection, path: Path | None) -> None:
    if not _pragma(database, "schema_version"):
        with database:
            database.execute("BEGIN IMMEDIATE")
            if not _pragma(database, "schema_version"):  # another process may have been first
                if path:
                    os.chmod(path, 0o600)
                for statement in _FORMAT_1:
                    database.execute(statement)
    if _pragma(database, "application_id") != _APPLICATION:
        raise HistoryError(f"{path} is another program's database; name another file in GPU_SHARE_HISTORY")
    if (version := _pragma(database, "user_version")) > VERSION:
        raise HistoryError(
            f"the history {path} has format {version}, and this gpu-share reads format {VERSION}; upgrade gpu-share"
        )


@contextlib.contextmanager
def _in_this_format(database: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """The database itself, upgraded. An older one that cannot be written is read through a copy in memory."""
    try:
        _upgrade(database)
    except sqlite3.OperationalError as error:
        log.debug("the history keeps its format: %s", error)
    else:
        yield database
        return
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as copy:
        database.execute("BEGIN")  # take the read lock first, since `backup` would wait for it without end
        _pragma(database, "user_version")
        database.backup(copy)
        database.rollback()
        _upgrade(copy)
        copy.row_factory = sqlite3.Row
        copy.execute("PRAGMA query_only = ON")  # or the spool would be moved into it, and lost
        yield copy


def _upgrade(database: sqlite3.Connection) -> None:
    if _pragma(database, "user_version") < VERSION:
        with database:
            database.execute("BEGIN IMMEDIATE")
            if _pragma(database, "user_version") < VERSION:  # another process may have been first
                for statement in _TO_FORMAT_2:
                    database.execute(statement)
