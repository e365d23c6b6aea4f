"""`gpu-share set`: change a job's cap, request or priority, or a batch's priority or width."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import click

from gpu_share import _ledger, _settings
from gpu_share._cli import _completion, _options
from gpu_share._control import batches, changing, choosing
from gpu_share._control.batches import KnownBatch
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._log import log
from gpu_share._settings import values
from gpu_share._sizes import parse_amount

_Value = TypeVar("_Value")


@click.command("set", epilog=_options.ABOUT_IDS)
@click.argument("given", metavar="[ID]", required=False, shell_complete=_completion.job_ids)
@click.option(
    "--label",
    metavar="NAME",
    shell_complete=_completion.labels,
    help="Change all your jobs and batches that have this label.",
)
@click.option("--memory", metavar="SIZE", help="The new cap on each of the job's GPUs, such as 4GiB or 50%.")
@click.option(
    "--request",
    metavar="SIZE",
    help="How much of the cap is always reserved. The job borrows the rest when it needs it.",
)
@click.option(
    "--priority", metavar="N", help="A job with a higher number gets room first, and its kernels run first."
)
@click.option(
    "-j",
    "--jobs",
    "width",
    type=click.IntRange(0, 10_000),
    metavar="N",
    help="How many of a batch's jobs run at once. 0 pauses the batch: its running jobs finish, and no more start.",
)
@_options.room_timeout
@_options.env_file
def command(
    given: str | None,
    label: str | None,
    memory: str | None,
    request: str | None,
    priority: str | None,
    width: int | None,
    timeout: float | None,
    env_file: str | None,
) -> None:
    """Change a job or a batch while it runs.

    Of a job you can change the cap, the request and the priority. Of a batch you can change the priority,
    and how many jobs run at once.

    If you raise a cap, this waits until the GPU has room for it. If you lower one, the job gives back what it only
    caches. A job that then still holds more than its new cap gets no further memory until it is below it.
    """
    if (given is None) == (label is None):
        raise click.UsageError("give either an ID from gpu-share status, or --label")
    if memory is None and request is None and priority is None and width is None:
        raise click.UsageError("there is nothing to set; give --memory, --request, --priority or --jobs")
    amount, rank = _read("--memory", memory, parse_amount), _read("--priority", priority, values.priority)
    requested = _read("--request", request, parse_amount)
    settings = _settings.load(env_file=env_file)
    log.setLevel(settings.log_level.upper())
    ledger = _ledger.Ledger(settings.state_dir)
    chosen = choosing.choose(ledger, [] if given is None else [given], [] if label is None else [label])
    _refuse_if_unfit(chosen, changes_memory=bool(amount or requested), changes_width=width is not None)
    for batch in chosen.batches:
        _change_batch(ledger, batch, width, rank)
    has_failed, longest = False, settings.reserve_timeout if timeout is None else timeout
    for job in chosen.jobs:
        try:
            if rank is not None:
                changing.set_priority(ledger, job, rank)
                click.echo(f"job {job.id} has priority {rank}")
            if amount or requested:
                click.echo(f"job {job.id} {changing.set_memory(ledger, job, amount, longest, requested)}")
        except GpuShareError as error:
            if len(chosen.jobs) == 1:
                raise
            log.error("job %s is not changed: %s", job.id, error)  # which is no reason to leave the others
            has_failed = True
    click.get_current_context().exit(int(has_failed))


def _refuse_if_unfit(chosen: choosing.Chosen, *, changes_memory: bool, changes_width: bool) -> None:
    """A command that is refused changes nothing."""
    if changes_width and not chosen.batches:
        raise SettingsError(f"{chosen.jobs[0].id} is a job, and --jobs is for a batch; see gpu-share status")
    if changes_memory and chosen.batches:
        raise SettingsError(
            f"{chosen.batches[0].id} is a batch, whose sizes cannot be changed while it runs; name one of its jobs, "
            "or cancel it and start it again with the new size and --resume"
        )
    for job in chosen.jobs if changes_memory else ():
        changing.page_to_change(job)


def _change_batch(ledger: _ledger.Ledger, batch: KnownBatch, width: int | None, priority: int | None) -> None:
    state = batches.change(batch, width, priority)
    if priority is not None:
        for job in choosing.jobs_of(ledger, [state]):
            if job.id not in state.with_own_priority:
                with contextlib.suppress(GpuShareError):  # it has ended, or has no use for a priority
                    changing.set_priority(ledger, job, priority)
        click.echo(f"batch {batch.id} has priority {priority}")
    if width:
        click.echo(f"batch {batch.id} runs at most {width:,} at once")
    elif width == 0:
        click.echo(
            f"batch {batch.id} is paused, with {state.running:,} still running; to go on, set --jobs to 1 or more"
        )


def _read(flag: str, text: str | None, parse: Callable[[str], _Value]) -> _Value | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise SettingsError(f"{flag} {text[:64] if text else ''!r}: {error}") from None
