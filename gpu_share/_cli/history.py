"""`gpu-share history`: what became of this user's jobs, and the caps that follow from that."""

import json
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gpu_share import _caps, _devices, _history, _process, _settings
from gpu_share._cli import _options
from gpu_share._cli._parsed import parsed_by
from gpu_share._cli._tables import line, megabytes, short_command, table
from gpu_share._errors import SettingsError
from gpu_share._history import commands, learning, queries
from gpu_share._history.learning import Learned
from gpu_share._history.queries import Selection
from gpu_share._history.record import storable
from gpu_share._history.runs import Runs
from gpu_share._masking import mask
from gpu_share._settings import Settings, env_edit, values
from gpu_share._sizes import MIB, mib

_LIMIT = _settings.variable("memory_limit")
_REQUEST = _settings.variable("memory_request")
_LISTED = 50
# The columns that a narrow terminal does without. The command then gets a line of its own.
_FIRST_TO_GO = ("Command", "Refusals>", "RAM>", "Parked>", "Needed>", "Waited>")
_LOG = "log: "
# A digest that no command has.
_A_NEW_INPUT = "new"

Row = Mapping[str, Any]


def _moment(text: str) -> float:
    try:
        if "-" not in text:
            return time.time() - values.duration(text)
        return datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text[:40]!r} is not a time; write how long ago, such as 12h or 7d, or a date, such as 2026-03-01T08:00"
        ) from None


@click.command("history")
@click.option(
    "--since",
    type=parsed_by(_moment),
    metavar="TIME",
    help="Only jobs that started since this time. Write how long ago, such as 12h or 7d, or a date.",
)
@click.option(
    "--until", type=parsed_by(_moment), metavar="TIME", help="Only jobs that started before this time."
)
@click.option(
    "--program", "programs", multiple=True, metavar="NAME", help="Only jobs of this program. May be repeated."
)
@click.option(
    "--label", "labels", multiple=True, metavar="NAME", help="Only jobs with this label. May be repeated."
)
@click.option("--id", "ids", multiple=True, metavar="ID", help="Only this job. May be repeated.")
@click.option(
    "--outcome",
    "outcomes",
    multiple=True,
    type=click.Choice(_history.OUTCOMES),
    help="Only jobs with this outcome. `failed` includes `refused` (by the cap) and `stopped` (by gpu-share). "
    "May be repeated.",
)
@click.option(
    "--unsuccessful", is_flag=True, help="Only jobs that have not succeeded, running ones included."
)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0, 10**9),
    default=_LISTED,
    metavar="N",
    help=f"List only the newest N jobs. 0 lists all.  [default: {_LISTED}]",
)
@click.option(
    "--summary",
    is_flag=True,
    help="Print one row for each program, with the cap that --memory auto would give it.",
)
@click.option(
    "--write-env",
    type=click.Path(path_type=Path, readable=False),
    help="Write each program's learned cap and request to this .env file. Its other lines are kept.",
)
@click.option(
    "--forget",
    is_flag=True,
    help="Delete the jobs that the filters choose, and what --memory auto has learned from them.",
)
@_options.env_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
def command(
    since: float | None,
    until: float | None,
    programs: Sequence[str],
    labels: Sequence[str],
    ids: Sequence[str],
    outcomes: Sequence[str],
    unsuccessful: bool,
    limit: int,
    summary: bool,
    write_env: Path | None,
    forget: bool,
    env_file: str | None,
    as_json: bool,
) -> None:
    """List your past jobs, and how each one ended.

    Peak is the most GPU memory that a job held, and Needed is that without what it only cached. Sizes are MiB.
    Below a job's row is what is known of why it failed, and the log of a batch's job.
    """
    if unsuccessful:
        if outcomes:
            raise click.UsageError("--unsuccessful and --outcome each choose the outcomes; give one of them")
        outcomes = [outcome for outcome in _history.OUTCOMES if outcome != "succeeded"]
    settings = _settings.load(env_file=env_file)
    path = _history.location(settings.history)
    if path is None:
        raise SettingsError(f"there is no history, because of {_settings.describe(settings, 'history')}")
    selection = Selection(
        since,
        until,
        [storable(_process.program_name([name]) or os.path.basename(name)) for name in programs],
        list(map(storable, labels)),
        [*outcomes, *(("refused", "stopped") if "failed" in outcomes else ())],
        list(map(storable, ids)),
    )
    if forget:
        is_limited = click.get_current_context().get_parameter_source("limit") != ParameterSource.DEFAULT
        if write_env or summary or as_json or is_limited:
            raise click.UsageError("--forget takes only the filters that choose its jobs; leave out the rest")
        click.echo(_forget(path, selection))
        return
    if write_env:
        if since or until or ids or outcomes or summary or as_json or labels[1:]:
            raise click.UsageError("--write-env takes only --program and one --label; leave out the rest")
        click.echo("\n".join(_write(settings, path, selection, write_env)))
        return
    rows = _programs(settings, path, selection) if summary else queries.jobs(path, selection, limit)
    if as_json:
        click.echo(json.dumps({"history": str(path), "programs" if summary else "jobs": rows}, indent=2))
    elif not rows:
        click.echo(
            f"No {'such ' if any(selection) else ''}job is recorded.\nThe history is {line(str(path))}"
        )
    elif summary:
        _show_programs(rows)
    else:
        _show_jobs(rows)
        if len(rows) == limit:
            click.echo(f"These are the newest {limit:,}; -n 0 lists all.", err=True)


def _forget(path: Path, selection: Selection) -> str:
    if not any(selection):
        raise click.UsageError(
            "--forget needs to know which jobs; add --id, --program, --label, --outcome or a time. "
            "--until 0s chooses all"
        )
    jobs, other_runs = queries.forget(path, selection)
    told = [f"{jobs:,} job{'s' * (jobs > 1)}"] if jobs else []
    told += (
        [f"what was learned from {other_runs:,} run{'s' * (other_runs > 1)} in other jobs"]
        if other_runs
        else []
    )
    return f"Forgot {', and '.join(told)}." if told else "No such job has ended, so nothing was forgotten."


def _learned(settings: Settings, runs: Sequence[learning.Run], digest: str = "") -> Learned | None:
    """A cap above the largest card would keep its program from ever being admitted."""
    largest = max((card.total or 0 for card in _devices.everything()), default=0) // MIB * MIB
    if not (found := learning.learn(runs, learning.NextJob(digest, largest))):
        return None
    size, reason = _caps.for_need(settings, found.size), found.reason
    if 0 < largest < size:
        size, reason = largest, f"{reason}, but lowered to the size of the largest card"
    return Learned(size, reason, min(size, _caps.for_need(settings, found.request or size)))


def _runs(path: Path, keys: Sequence[str] | None, selection: Selection) -> dict[str, Runs]:
    return queries.runs(path, keys, "" if selection.labels[1:] else "".join(selection.labels))


def _programs(settings: Settings, path: Path, selection: Selection) -> list[dict[str, Any]]:
    rows = queries.programs(path, selection)
    runs = _runs(path, [row["program"] for row in rows], selection)
    for row in rows:
        # What a shell or a launcher gets depends on the programs in its command.
        runs_others = commands.is_generic(row["program"]) and row["program"] != commands.UNNAMED
        learned = None if runs_others else _learned(settings, runs[row["program"]].job, _A_NEW_INPUT)
        row["auto"], row["auto_source"], row["auto_request"] = learned or (None, None, None)
        row["program"] = mask(row["program"])
    return rows


def _write(settings: Settings, path: Path, selection: Selection, target: Path) -> list[str]:
    """An override bounds each process of its program, whatever starts it."""
    env_edit.check(target)
    found = {
        key: _learned(settings, runs.process)
        for key, runs in _runs(path, selection.programs or None, selection).items()
    }
    figures = {
        f"{name}__{_process.override_key(key)}": f"{size // MIB}MiB"
        for key, learned in found.items()
        if learned and not commands.is_generic(key)
        for name, size in ((_LIMIT, learned.size), (_REQUEST, learned.request))
    }
    told = env_edit.write(target, figures, os.environ)
    return told or ["No program has a learned cap yet, so the file was left as it is."]


def _show_jobs(jobs: Sequence[Row]) -> None:
    """A row for each job, with its notes below it. Only a terminal has a width to keep to."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    rows = list(map(_cells, jobs))
    headings = [name for name in rows[0] if any(row[name] not in ("-", "0") for row in rows)]
    spare = [name for name in _FIRST_TO_GO if name in headings]
    while True:
        first, *lines = table(headings, [[row[name] for name in headings] for row in rows]).split("\n")
        if not spare or max(map(len, [click.unstyle(first), *lines])) <= width:
            break
        headings.remove(spare.pop(0))
    shown = [first]
    for job, text in zip(jobs, lines, strict=True):
        shown.append(text)
        for note in ([] if "Command" in headings else [f"command: {job['command']}"]) + _notes(job):
            shown += _indented(line(note), width)
    click.echo("\n".join(shown))


def _cells(job: Row) -> dict[str, str]:
    return {
        "Started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job["started"])),
        "ID": job["id"],
        "Label": job["label"],
        "Outcome": _outcome(job),
        "Cap>": _size(job["cap"]),
        "Peak>": _size(job["peak"]),
        "Needed>": _size(job["needed"]),
        "RAM>": _size(job["host_peak"]),
        "Waited>": _length(job["waited_seconds"]),
        "Ran>": _length(job["run_seconds"]),
        "Parked>": _length(job["parked_seconds"]),
        "Refusals>": f"{job['refusals']:,}",
        "Command": short_command(job["command"]),
    }


def _indented(note: str, width: int) -> list[str]:
    """A path stays in one piece, so that it can be copied."""
    if len(note) + 4 <= width or note.startswith(_LOG):
        return [f"    {note}"]
    return textwrap.wrap(
        note,
        width,
        break_long_words=False,
        break_on_hyphens=False,
        initial_indent=" " * 4,
        subsequent_indent=" " * 6,
    )


def _show_programs(programs: Sequence[Row]) -> None:
    headings = [
        "Program",
        "Jobs>",
        "Outcomes",
        "Peak>",
        "Needed>",
        "Waited>",
        "Ran>",
        "Refusals>",
        "Request>",
        "Auto>",
        "From",
    ]
    rows = [
        [
            each["program"],
            f"{each['jobs']:,}",
            ", ".join(f"{each['outcomes'][o]:,} {o}" for o in _history.OUTCOMES if o in each["outcomes"]),
            *(_size(each[name]) for name in ("peak", "needed")),
            *(_length(each[f"{name}_seconds"]) for name in ("waited", "run")),
            f"{each['refusals']:,}",
            _size(each["auto_request"]),
            _size(each["auto"]),
            each["auto_source"] or "",
        ]
        for each in programs
    ]
    click.echo(table(headings, rows))


def _outcome(job: Row) -> str:
    status = job["status"]
    return str(job["outcome"]) + (
        "" if not status else f" ({status})" if status > 0 else f" (signal {-status})"
    )


def _notes(job: Row) -> list[str]:
    source = job["cap_source"] or ""
    is_unexplained = job["outcome"] == "refused" and not job["reason"]
    is_telling = ("auto" in source or is_unexplained) and source not in (job["reason"] or "")
    held_back = f"held back {_length(job['held_back_seconds'])}" if job["held_back_seconds"] >= 0.1 else ""
    notes = [job["reason"], source if is_telling else "", held_back, *job["escapes"], _program_caps(job)]
    if job["log"] and job["outcome"] != "succeeded":
        notes.append(_LOG + job["log"])
    return list(dict.fromkeys(filter(None, notes)))


def _program_caps(job: Row) -> str:
    """Nothing where the column Cap says it all."""
    caps = job["program_caps"]
    if set(caps.values()) <= {job["cap"]}:
        return ""
    each = (f"{name} {mib(cap) if cap else 'none'}" for name, cap in caps.items())
    return f"each program's cap: {', '.join(each)}"


def _size(size: int | None) -> str:
    return megabytes(size) if size else "-"


def _length(seconds: float | None) -> str:
    if not seconds:
        return "-"
    unit, name = (3600, "h") if seconds >= 7200 else (60, "m") if seconds >= 120 else (1, "s")
    return f"{seconds / unit:,.1f}{name}"
