"""`gpu-share cancel`: take a job out of the queue, or stop it."""

import click

from gpu_share import _ledger, _settings
from gpu_share._control import ending, jobs


@click.command("cancel")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long a job has between SIGTERM and SIGKILL.",
)
@click.option("--env-file", metavar="FILE", help="Read the ledger's folder from FILE instead of .env.")
def command(ids: tuple[str, ...], grace: float, env_file: str | None) -> None:
    """Remove waiting jobs from the queue, or stop running ones. Only your own.

    An ID is one from `gpu-share status`, or a beginning that only one has.
    """
    ledger = _ledger.Ledger(_settings.load(env_file=env_file).state_dir)
    entries = ledger.entries()
    # All are looked up before any is touched, and waiters go first, or the end of a holder would admit them.
    found = {job.id: job for job in (jobs.find_own(entries, given) for given in ids)}
    for job in sorted(found.values(), key=lambda job: not job.is_waiter):
        click.echo(f"job {job.id} {ending.cancel(ledger, job, grace)}")
