"""`gpu-share status`: who holds what, who waits, and use against cap."""

import contextlib
import json
import time
from dataclasses import asdict

import click
from rich.console import Console, Group
from rich.text import Text

from gpu_share import _devices, _ledger, _settings
from gpu_share._cli._tables import megabytes, show, table
from gpu_share._ledger.overview import CardState, JobState, Share, overview

_REFRESH_SECONDS = 1
_COMMAND_WIDTH = 60


@click.command("status")
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in bytes; with --watch, one object a line.")
@click.option("--env-file", metavar="FILE", help="Read the ledger's folder from FILE instead of .env.")
def command(watch: bool, as_json: bool, env_file: str | None) -> None:
    """Show the reservations on this machine, and the jobs that wait for one."""
    ledger = _ledger.Ledger(_settings.load(env_file=env_file).state_dir)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            _report(ledger, as_json=as_json, watch=watch)
            if not watch:
                return
            time.sleep(_REFRESH_SECONDS)


def _report(ledger: _ledger.Ledger, *, as_json: bool, watch: bool) -> None:
    cards, jobs = overview([card for card in _devices.everything() if not card.problem], ledger.entries())
    if as_json:
        found = {
            "ledger": ledger.folder.path,
            "devices": [*map(asdict, cards)],
            "jobs": [*map(_as_data, jobs)],
        }
        click.echo(json.dumps(found, indent=None if watch else 2))
        return
    if watch:
        Console().clear()
    show(Group(_cards(cards), Text(), _jobs(jobs, ledger.folder.path)))


def _as_data(job: JobState) -> dict[str, object]:
    """`process_cap` is there only where it says something."""
    return asdict(job, dict_factory=lambda pairs: {k: v for k, v in pairs if v or k != "process_cap"})


def _cards(cards: list[CardState]) -> Group:
    headings = ["GPU", "Name", "Total MiB>", "Used>", "Reserved>", "Outside>", "Room>"]
    rows = [
        [_short(c.uuid), c.name, *map(megabytes, (c.total, c.used, c.reserved, c.outside, c.room))]
        for c in cards
    ]
    return Group(table(headings, rows) if rows else Text("No GPU."))


def _jobs(jobs: list[JobState], folder: str) -> Group:
    headings = ["State", "GPU", "Used MiB>", "Cap>", "User", "PID>", "For>", "Command"]
    rows = [row for job in jobs for row in _rows(job)]
    return Group(
        table(headings, rows) if rows else Text(f"No job holds or waits for a reservation in {folder}.")
    )


def _rows(job: JobState) -> list[list[str]]:
    state = f"{job.state} (nested)" if job.parent else job.state
    shown = job.command if len(job.command) <= _COMMAND_WIDTH else job.command[: _COMMAND_WIDTH - 3] + "..."
    who = [job.user, str(job.pid or "-"), _age(time.time() - job.since), shown]
    if job.state == "waiting":
        need = min((share.cap for share in job.cards), default=0)
        return [[state, _wanted(job), "-", megabytes(need), *who]]
    return [
        [
            state,
            _short(share.uuid),
            megabytes(share.used),
            _cap(share),
            *who,
        ]
        for share in job.cards
    ]


def _cap(share: Share) -> str:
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
