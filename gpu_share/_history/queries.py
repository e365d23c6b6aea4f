"""Questions to the history. Each raises HistoryError. SQLite is loaded only when one is asked."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpu_share import _process
from gpu_share._history import runs as stored_runs
from gpu_share._history.commands import Command
from gpu_share._history.record import STATUS_MEANINGS, Counters, damaged
from gpu_share._history.runs import Runs, Steps
from gpu_share._masking import mask

if TYPE_CHECKING:
    import sqlite3

# A job is about to start, and will do without the newest records rather than wait long for them.
_PATIENCE_OF_A_JOB = 2.0


class Selection(NamedTuple):
    """Which jobs. What is left out does not narrow it."""

    since: float | None = None
    until: float | None = None
    programs: Sequence[str] = ()
    labels: Sequence[str] = ()
    outcomes: Sequence[str] = ()
    ids: Sequence[str] = ()


def counters(path: Path) -> list[Counters]:
    """In the order in which each first had anything to count."""
    with _reading(path) as database:
        return [Counters(*row) for row in database.execute("SELECT * FROM counters ORDER BY rowid")]


def outcomes(path: Path) -> dict[tuple[str, str], int]:
    """How many jobs have ever ended, by label and outcome, in the order in which each pair first occurred."""
    with _reading(path) as database:
        rows = database.execute("SELECT label, outcome, jobs FROM outcomes ORDER BY rowid")
        return {(label, outcome): count for label, outcome, count in rows}


def jobs(path: Path, selection: Selection, limit: int | None) -> list[dict[str, Any]]:
    """The newest `limit` jobs, oldest first."""
    where, values = _where(selection)
    newest = f"SELECT number FROM jobs INDEXED BY by_time WHERE {where} ORDER BY started DESC LIMIT ?"
    with _reading(path) as database:
        query = f"SELECT * FROM jobs WHERE number IN ({newest}) ORDER BY started"
        rows = database.execute(query, [*values, limit or -1]).fetchall()
    try:
        return list(map(_job, rows))
    except (
        ValueError,
        TypeError,
        AttributeError,
    ) as error:  # SQLite checks its own structure, but not what a cell holds
        raise damaged(path, error) from None


def programs(path: Path, selection: Selection) -> list[dict[str, Any]]:
    """Sums for each program. GROUP BY would compare two texts at every record, those of other times too."""
    where, values = _where(selection)
    query = f"""
        SELECT outcome, count(*) AS jobs, max(peak) AS peak, max(needed) AS needed,
            total(run_seconds) AS run_seconds, total(waited_seconds) AS waited_seconds, sum(refusals) AS refusals
        FROM jobs INDEXED BY by_program WHERE program = ? AND outcome = ? AND {where}"""
    grouped: dict[str, list[sqlite3.Row]] = {}
    with _reading(path) as database:
        for program in _distinct(database, "program", "1"):
            for outcome in _distinct(database, "outcome", "program = ?", program):
                if (row := database.execute(query, [program, outcome, *values]).fetchone())["jobs"]:
                    grouped.setdefault(program, []).append(row)
    return [_summed(program, rows) for program, rows in grouped.items()]


def _distinct(database: "sqlite3.Connection", column: str, where: str, *values: str) -> Iterator[str]:
    """In order, with one step through the index for each."""
    query = f"SELECT min({column}) FROM jobs INDEXED BY by_program WHERE {where}"
    found = database.execute(query, values).fetchone()[0]
    while found is not None:
        yield found
        found = database.execute(f"{query} AND {column} > ?", [*values, found]).fetchone()[0]


def runs(path: Path, keys: Iterable[str] | None, label: str = "") -> dict[str, Runs]:
    """By program, or for all that have used a GPU if `keys` is None."""
    with _reading(path, to_learn=True) as database:
        chosen = stored_runs.users(database) if keys is None else keys
        return {key: stored_runs.of_program(database, key, label) for key in chosen}


def for_job(path: Path, command: Command, programs: Iterable[str], label: str) -> dict[str, Steps]:
    """What is known of each of `programs`, where "" is the job's own command."""
    with _reading(path, to_learn=True) as database:
        return {
            key: Steps([[stored_runs.of_program(database, key, label)]])
            if key
            else stored_runs.of_command(database, command, label)
            for key in programs
        }


def forget(path: Path, selection: Selection) -> tuple[int, int]:
    """Drop the jobs that have ended, and what was learned from them. Gives the number of jobs, and of other runs.

    Those are runs as a step of another job, and runs whose job's record has made room for newer ones.
    """
    where, values = _where(selection)
    chosen = f"FROM jobs WHERE outcome != 'running' AND {where}"
    with _reading(path) as database, database:
        database.execute("PRAGMA secure_delete = ON")
        database.execute("BEGIN IMMEDIATE")
        database.execute(f"DELETE FROM runs WHERE job IN (SELECT id {chosen})", values)
        # A run from format 1 does not name its job, but they ended together.
        ends = database.execute(f"SELECT started + coalesce(run_seconds, 0) {chosen}", values).fetchall()
        database.execute("CREATE INDEX by_end ON runs (ended) WHERE job = ''")
        database.executemany(
            "DELETE FROM runs WHERE job = '' AND ended BETWEEN ?1 - 0.001 AND ?1 + 0.001", ends
        )
        database.execute("DROP INDEX by_end")
        count = database.execute(f"DELETE {chosen}", values).rowcount
        if selection.outcomes or selection.ids:
            return count, 0
        keys = [_process.override_key(name) for name in selection.programs]
        where, values = _where(selection._replace(programs=keys), time="ended", program="key")
        return count, database.execute(f"DELETE FROM runs WHERE {where}", values).rowcount


def _reading(path: Path, *, to_learn: bool = False) -> "AbstractContextManager[sqlite3.Connection]":
    from gpu_share._history import store

    return store.reading(path, _PATIENCE_OF_A_JOB, with_running=False) if to_learn else store.reading(path)


def _where(
    selection: Selection, *, time: str = "started", program: str = "program"
) -> tuple[str, list[object]]:
    terms = list(_terms(selection, time, program))
    return " AND ".join(text for text, _ in terms) or "1", [value for _, values in terms for value in values]


def _terms(selection: Selection, time: str, program: str) -> Iterator[tuple[str, Sequence[object]]]:
    if selection.since is not None:
        yield f"{time} >= ?", [selection.since]
    if selection.until is not None:
        yield f"{time} < ?", [selection.until]
    lists = {
        program: selection.programs,
        "label": selection.labels,
        "outcome": selection.outcomes,
        "id": selection.ids,
    }
    for column, values in lists.items():
        if values:
            yield f"{column} IN ({', '.join('?' * len(values))})", values


def _job(row: "sqlite3.Row") -> dict[str, Any]:
    """Records that 0.1.0 wrote were stored with their secrets."""
    job = dict(row)
    del job["number"]
    job["reason"] = job["reason"] or STATUS_MEANINGS.get(job["status"])
    return job | {
        **{name: job[name] and mask(job[name]) for name in ("program", "label", "command", "reason")},
        "cards": row["cards"].split(",") if row["cards"] else [],
        "escapes": list(map(mask, json.loads(row["escapes"]))) if row["escapes"] else [],
        "program_caps": dict(json.loads(row["program_caps"] or "{}")),
    }


def _summed(program: str, rows: "list[sqlite3.Row]") -> dict[str, Any]:
    sums = ("jobs", "refusals", "run_seconds", "waited_seconds")
    return {
        "program": program,
        **{name: round(sum(row[name] for row in rows), 3) for name in sums},
        **{name: max(row[name] or 0 for row in rows) or None for name in ("peak", "needed")},
        "outcomes": {row["outcome"]: row["jobs"] for row in rows},
    }
