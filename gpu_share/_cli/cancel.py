"""`gpu-share cancel`: take a job out of the queue, or stop it."""

import click

from gpu_share import _history, _ledger, _settings
from gpu_share._cli import _options
from gpu_share._cli._parsed import parsed_by
from gpu_share._control import batches, choosing, ending
from gpu_share._history import spool, store
from gpu_share._settings import values


@click.command("cancel", epilog=_options.ABOUT_IDS)
@_options.job_ids
@_options.job_labels
@click.option(
    "--grace",
    type=parsed_by(values.duration_flag),
    default="10s",
    show_default=True,
    metavar="TIME",
    help="How long a job may take to end, before it is killed.",
)
@_options.env_file
def command(ids: tuple[str, ...], labels: tuple[str, ...], grace: float, env_file: str | None) -> None:
    """Stop your jobs or batches, whether they run or wait.

    A running job's command gets SIGTERM first, so that it can save its work. Its other processes get it afterwards.
    A cancelled batch goes on where it was if you start it again with --resume.
    """
    settings = _settings.load(env_file=env_file)
    ledger = _ledger.Ledger(settings.state_dir)
    chosen = choosing.choose(ledger, ids, labels)
    for batch in chosen.batches:  # first, or the end of a job would make room for a batch's next
        batches.begin_to_cancel(batch, grace)
    for job, how in ending.cancel(ledger, chosen.jobs, grace):
        click.echo(f"job {job.id} {how}")
    batches.await_end(chosen.batches, grace)
    for batch in chosen.batches:
        click.echo(f"batch {batch.id} has ended; to go on with it, start it again with --resume")
    # A job that nobody watched has left its last figures, and the reason for its end, only on its page.
    if (history := _history.location(settings.history)) and spool.waiting(history):
        store.tidy(history)
