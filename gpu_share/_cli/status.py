"""`gpu-share status`: who holds what, who waits, and use against cap."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict

import click

from gpu_share import _ledger, _settings
from gpu_share._cli import _options
from gpu_share._cli._tables import line, megabytes, short_command, table
from gpu_share._control import report
from gpu_share._control.report import BatchProgress, CardShare, JobState, MachineState, ProcessState
from gpu_share._ledger.overview import CardState
from gpu_share._output import printable

_REFRESH_SECONDS = 1
_ID_WIDTH = 8
# These are in the JSON only where they say something.
_OPTIONAL = (
    "process_cap",
    "working_cap",
    "wanted",
    "request",
    "borrowed",
    "overdue",
    "parked",
    "other_ledger",
)
_HEADINGS = [
    "ID",
    "Label",
    "State",
    "GPU",
    "Peak MiB>",
    "Used>",
    "Cap>",
    "Refused>",
    "User",
    "PID>",
    "For>",
    "Command",
]


@click.command("status")
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print JSON, with sizes in bytes. With --watch, each line is one object.",
)
@_options.env_file
def command(watch: bool, as_json: bool, env_file: str | None) -> None:
    """Show the GPUs, your batches, and the jobs that run or wait.

    For each GPU, Reserved is what is promised to jobs, and Outside is what programs without a reservation use.
    Room is what is left for a new job. Sizes are MiB.
    """
    ledger = _ledger.Ledger(_settings.load(env_file=env_file).state_dir)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            _print(report.take(ledger), as_json=as_json, watch=watch)
            if not watch:
                return
            time.sleep(_REFRESH_SECONDS)


def _print(found: MachineState, *, as_json: bool, watch: bool) -> None:
    if as_json:
        data = asdict(found, dict_factory=lambda pairs: {k: v for k, v in pairs if v or k not in _OPTIONAL})
        click.echo(json.dumps(data, indent=None if watch else 2))
        return
    if watch:
        click.clear()
    click.echo("\n".join(_parts(found)))


def _parts(found: MachineState) -> Iterator[str]:
    yield _cards(found.devices)
    yield ""
    if found.batches:
        yield _batches(found.batches)
        yield ""
    nobody = line(f"No job holds or waits for a reservation in {found.ledger}.")
    yield _jobs(found.jobs) if found.jobs else nobody
    if found.unreserved:
        yield "\nThese jobs have no reservation here, so what they use counts as Outside:"
        yield _jobs(found.unreserved)
        yield from _other_ledgers(found.unreserved)


def _other_ledgers(jobs: list[JobState]) -> Iterator[str]:
    """Two ledgers may each promise the same memory, which nobody would guess from the table."""
    for ledger in sorted({job.other_ledger for job in jobs if job.other_ledger}):
        ids = ", ".join(job.id[:_ID_WIDTH] for job in jobs if job.other_ledger == ledger)
        yield line(
            f"Reserved in another ledger, {printable(ledger, 300)}: {ids}. "
            "Jobs wait for each other only if they have the same GPU_SHARE_STATE_DIR."
        )


def _cards(cards: list[CardState]) -> str:
    headings = ["GPU", "Name", "Total MiB>", "Used>", "Reserved>", "Outside>", "Room>"]
    rows = [
        [_short(c.uuid), c.name, *map(megabytes, (c.total, c.used, c.reserved, c.outside, c.room))]
        for c in cards
    ]
    return table(headings, rows) if rows else "No GPU."


def _batches(batches: list[BatchProgress]) -> str:
    headings = [
        "Batch",
        "Label",
        "State",
        "Running>",
        "Waiting>",
        "Done>",
        "Failed>",
        "Left>",
        "User",
        "For>",
        "List",
    ]
    rows = [
        [
            batch.id[:_ID_WIDTH],
            batch.label,
            batch.activity + (f" (priority {batch.priority})" if batch.priority else ""),
            f"{batch.running:,} of {batch.width:,}" if batch.width else f"{batch.running:,}",
            *(f"{count:,}" for count in (batch.waiting, batch.done, batch.failed)),
            "-" if batch.seconds_left is None else _age(batch.seconds_left),
            batch.user,
            _age(time.time() - batch.since),
            batch.source,
        ]
        for batch in batches
    ]
    return table(headings, rows)


def _jobs(jobs: list[JobState]) -> str:
    return table(_HEADINGS, [row for job in jobs for row in _rows(job)])


def _rows(job: JobState) -> Iterator[list[str]]:
    name = [job.id[:_ID_WIDTH], job.label or "-", _state(job)]
    # A pipe gets all of the command, for grep.
    shown = short_command(job.command) if sys.stdout.isatty() else job.command
    who = [job.user, str(job.pid or "-"), _age(time.time() - job.since) if job.since else "-", shown]
    if job.state == "waiting":
        least = min(job.cards, key=lambda share: share.cap, default=CardShare("", 0, None))
        yield [
            *name,
            _wanted(job),
            "-",
            "-",
            _cap(least) if least.request else megabytes(least.cap),
            "-",
            *who,
        ]
        return
    peak, refusals = ("-", "-") if job.refusals is None else (megabytes(job.peak), f"{job.refusals:,}")
    for share in job.cards:
        yield [*name, _short(share.uuid), peak, megabytes(share.used), _cap(share), refusals, *who]
    if not job.cards:
        yield [*name, "-", peak, "-", "-", refusals, *who]
    if len({process.pid for process in job.processes}) > 1:
        yield from map(_process_row, job.processes)


def _process_row(process: ProcessState) -> list[str]:
    cap = megabytes(process.cap) if process.cap else "none"
    figures = [megabytes(process.peak), megabytes(process.used), cap, f"{process.refusals:,}"]
    return [
        "",
        "",
        f"  {process.activity}",
        _short(process.uuid or "-"),
        *figures,
        "",
        str(process.pid),
        "",
        "",
    ]


def _state(job: JobState) -> str:
    borrowed = max((share.borrowed or 0 for share in job.cards), default=0)
    debt = f"{'cannot repay' if job.overdue else 'has borrowed'} {megabytes(borrowed)}"
    held_back = job.held_back_seconds or 0
    notes = {
        debt: borrowed,
        "nested": job.parent,
        "above its new cap": job.pending,
        f"priority {job.priority}": job.priority,
        f"held back {_age(held_back)}": held_back >= 1,
    }
    said = ", ".join(note for note, applies in notes.items() if applies)
    return f"{job.activity} ({said})" if said else job.activity


def _cap(share: CardShare) -> str:
    if share.wanted or share.working_cap:
        return f"{megabytes(share.cap)} of {megabytes(share.wanted or share.working_cap)}"
    each = f" ({megabytes(share.process_cap)} a process)" if share.process_cap else ""
    return megabytes(share.cap) + each if share.cap else "none"


def _wanted(job: JobState) -> str:
    if len(job.cards) == 1:
        return _short(job.cards[0].uuid)
    return f"{'all' if job.gpus == len(job.cards) else f'any {job.gpus} of'} {len(job.cards)}"


def _short(uuid: str) -> str:
    """The beginning of a UUID is enough for the visibility variables too."""
    return uuid[:12] if uuid.startswith(("GPU-", "MIG-")) else uuid


def _age(seconds: float) -> str:
    minutes, second = divmod(max(0, int(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
