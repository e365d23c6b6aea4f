"""A batch's progress on stderr, and its summary as text or JSON."""

import contextlib
import logging
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import get_args

from gpu_share import _settings
from gpu_share._batch.executor import Attempt
from gpu_share._batch.scheduler import JobResult, Outcome, Scheduler
from gpu_share._history.record import STATUS_MEANINGS
from gpu_share._log import log
from gpu_share._masking import mask
from gpu_share._output import printable

_QUIET_SECONDS = 30
_MOST_LISTED = 20


@contextlib.contextmanager
def progress(batch: Scheduler) -> Iterator[Callable[[Sequence[JobResult]], None]]:
    """A bar on a terminal, else a line now and then. Failures are told at once."""
    with (_bar if sys.stderr and sys.stderr.isatty() else _lines)(batch) as update:

        def show(ended: Sequence[JobResult]) -> None:
            for result in ended:
                if result.outcome == "failed":
                    again = _again(result, batch.rerun_of(result.job))
                    log.warning("line %d failed: %s%s", result.job.line, _cause(result), again)
                for escape in result.ending.escapes if result.ending and not result.ending.problem else ():
                    log.warning("line %d: %s", result.job.line, escape)
            update()

        yield show


def _again(result: JobResult, rerun: Attempt | None) -> str:
    if not rerun:
        return ""
    if result.ending and result.ending.has_mps_fault:
        return "; it will run again with time slices"
    return "; it will run again" + (" with a larger cap" if rerun.plan.memory != result.memory else "")


@contextlib.contextmanager
def _bar(batch: Scheduler) -> Iterator[Callable[[], None]]:
    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[left]}", style="progress.remaining"),
        bars.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=4,
    )
    task = bar.add_task("", total=batch.total, left=_left(batch))
    bar.start()
    try:
        yield lambda: bar.update(task, completed=batch.done, description=_doing(batch), left=_left(batch))
    finally:
        with contextlib.suppress(OSError):  # after a hang-up the terminal is gone
            bar.stop()


@contextlib.contextmanager
def _lines(batch: Scheduler) -> Iterator[Callable[[], None]]:
    start = said = time.monotonic()
    told_wait = False

    def update() -> None:
        nonlocal said, told_wait
        now = time.monotonic()
        stuck = bool(batch.executor.obstacle) and not batch.running and now - start > 1
        if now - said >= _QUIET_SECONDS or (stuck and not told_wait):
            log.info("%d of %d done, %s", batch.done, batch.total, _doing(batch))
            said, told_wait = now, stuck

    yield update


def _left(batch: Scheduler) -> str:
    seconds = batch.seconds_left()
    return "-:--:--" if seconds is None else str(timedelta(seconds=round(seconds)))


def _doing(batch: Scheduler) -> str:
    waiting = f"; the next job waits: {batch.executor.obstacle}" if batch.executor.obstacle else ""
    paused = "" if batch.width else "; paused by gpu-share set"
    return f"{len(batch.running)} running, {batch.failed} failed{waiting}{paused}"


def summary(batch: Scheduler, folder: Path) -> str:
    """The failures, then the counts."""
    failed = [result for result in batch.results.values() if result.outcome == "failed"]
    lines = ["These jobs have failed:"] if failed else []
    for result in failed[:_MOST_LISTED]:
        command = printable(mask(result.job.command), 100)
        what = command if _is_one_stream() else f"{_cause(result)}\n  {command}"
        lines.append(f"line {result.job.line}: {what}\n  log: {result.log}")
    if failed[_MOST_LISTED:]:
        lines.append(f"and {len(failed) - _MOST_LISTED:,} more failures; --json lists all")
    counts = _counts(batch)
    parts = [f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items() if n or name == "succeeded"]
    lines.append(f"{', '.join(parts)} in {batch.seconds:,.1f} s; logs are in {folder}")
    if batch.has_failed_fast and counts["not_started"]:
        lines.append("Because of --fail-fast, no job was started after the first failure.")
    if not batch.complete:
        lines.append("To run only the jobs that have not succeeded, start the batch again with --resume.")
    return "\n".join(lines)


def _is_one_stream() -> bool:
    """Whether the summary's reader has seen each failure's cause already, on stderr."""
    with contextlib.suppress(OSError):
        return log.isEnabledFor(logging.WARNING) and os.path.sameopenfile(1, 2)
    return False


def as_json(batch: Scheduler, folder: Path) -> dict[str, object]:
    """Every job, in the order of the list."""
    jobs = [_job_as_json(result) for result in batch.results.values()]
    return {**_counts(batch), "seconds": round(batch.seconds, 3), "logs": str(folder), "jobs": jobs}


def _job_as_json(result: JobResult) -> dict[str, object]:
    ending = result.ending
    return {
        "line": result.job.line,
        "command": mask(result.job.command),
        "outcome": result.outcome,
        "status": ending and ending.status,
        "reason": _cause(result) if result.outcome == "failed" else None,
        "seconds": ending and round(ending.seconds, 3),
        "attempts": result.attempts,
        "memory": result.memory,
        "gpu": ending and ending.gpu,
        "log": result.log and str(result.log),
    }


def _counts(batch: Scheduler) -> dict[str, int]:
    counts = Counter(result.outcome for result in batch.results.values())
    return {outcome: counts[outcome] for outcome in get_args(Outcome)}


def _cause(result: JobResult) -> str:
    ending = result.ending
    if ending is None or ending.status is None or ending.problem:
        return (ending and ending.problem) or "it did not run"
    how = f"exit status {ending.status}" + (f" from {ending.failed_step}" if ending.failed_step else "")
    if ending.status < 0:
        how = f"killed by signal {-ending.status} ({signal.strsignal(-ending.status)})"
    if ending.has_mps_fault:
        return f"{how}, after a fault that failed every client of its MPS server"
    if why := ending.full_card or STATUS_MEANINGS.get(ending.status):
        how += f"; {why}"
    if refused := ending.refused_by:
        # The account names the cap. Where that is the batch's own, its source says nothing new.
        is_own = refused.source.startswith(("--memory", _settings.variable("job_limit")))
        how += f"; {refused.account}" + ("" if is_own else f", set by {refused.source}")
    return f"{how}; {result.given_up}" if result.given_up else how
