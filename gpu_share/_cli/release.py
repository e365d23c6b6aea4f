"""`gpu-share release`: have idle jobs give their GPU memory back now."""

import click

from gpu_share import _ledger, _settings
from gpu_share._cli import _options
from gpu_share._cli._parsed import parsed_by
from gpu_share._control import choosing, releasing
from gpu_share._settings import values


@click.command("release", epilog=_options.ABOUT_IDS)
@_options.job_ids
@_options.job_labels
@click.option(
    "--timeout",
    type=parsed_by(values.duration_flag),
    default="10s",
    show_default=True,
    metavar="TIME",
    help="How long to wait for a busy job to become idle.",
)
@_options.env_file
def command(ids: tuple[str, ...], labels: tuple[str, ...], timeout: float, env_file: str | None) -> None:
    """Have your idle jobs give their GPU memory back now.

    This is for jobs that were started with --idle. With trim, a job gives back the memory that it only caches.
    With swap or park, its data also moves to host RAM. The job runs on, and takes its memory again when it next works.
    """
    ledger = _ledger.Ledger(_settings.load(env_file=env_file).state_dir)
    chosen = choosing.choose(ledger, ids, labels)
    found = chosen.jobs + choosing.jobs_of(ledger, (batch.state for batch in chosen.batches))
    # A waiter holds nothing. That is worth an error only if it was named, or if there is no other job.
    named = tuple(given.strip().lower() for given in ids)
    found = [job for job in found if not job.is_waiter or job.id.startswith(named)] or found
    if not found:
        click.echo(f"batch {chosen.batches[0].id} has no job on this machine")
    has_failed = False
    for outcome in releasing.release(ledger, found, timeout):
        has_failed |= outcome.has_failed
        prefix = "gpu-share: " if outcome.has_failed else ""
        click.echo(f"{prefix}job {outcome.job.id} {outcome.text}", err=outcome.has_failed)
    click.get_current_context().exit(int(has_failed))
