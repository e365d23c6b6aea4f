"""`gpu-share batch`: run a list of commands, each on a GPU that has room for it."""

import functools
import io
import itertools
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import click

from gpu_share._batch import display, joblist, preview, remote, scheduler
from gpu_share._batch.executor import Executor
from gpu_share._batch.journal import Journal, to_skip
from gpu_share._batch.local import LocalExecutor
from gpu_share._batch.plans import Planner
from gpu_share._cli import _completion, _options
from gpu_share._cli._sharing_options import sharing_options
from gpu_share._cli._tables import megabytes, short_command, table
from gpu_share._job import launching, rules
from gpu_share._log import log
from gpu_share._settings import Given

_MOST_MISTAKES = 20
_LOGS_FOR_A_PIPE = "batch.logs"


@click.command("batch")
@click.argument("file", type=_completion.FILE, default="-")
@click.option(
    "-j",
    "--jobs",
    "width",
    type=click.IntRange(1, 10_000),
    metavar="N",
    help="Run at most N jobs at once.  "
    "[default: one for each CPU core if all jobs have a cap, or else one for each GPU]",
)
@click.option(
    "--memory",
    metavar="SIZE",
    help="The cap on each job's GPU memory, unless its line gives one. "
    "Write a size (4GiB), a part of the GPU (25%), or auto to learn it from earlier runs.",
)
@_options.policy
@click.option("--resume", is_flag=True, help="Skip the jobs that succeeded in an earlier run of this list.")
@click.option(
    "--retry-oom",
    is_flag=True,
    help="If a job fails after its cap refused it memory, run it again with twice the cap.",
)
@click.option(
    "--retries",
    type=click.IntRange(0, 1000),
    default=0,
    metavar="N",
    help="If a job fails, run it again, up to N more times.",
)
@click.option("--fail-fast", is_flag=True, help="Start no more jobs once one has failed.")
@click.option(
    "--dry-run", is_flag=True, help="Run nothing. Print each line with the cap that it would get, and why."
)
@sharing_options
@click.option(
    "--logs",
    type=_completion.FILE,
    metavar="FOLDER",
    help="Where to keep each job's output, and the record that --resume reads.  [default: FILE.logs]",
)
@click.option(
    "--ray", metavar="ADDRESS", help="Run the jobs on the Ray cluster at this address: HOST:PORT, or auto."
)
@_options.env_file
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
def command(
    file: str,
    width: int | None,
    memory: str | None,
    policy: str | None,
    resume: bool,
    retry_oom: bool,
    retries: int,
    fail_fast: bool,
    dry_run: bool,
    sharing: dict[str, Given],
    logs: str | None,
    ray: str | None,
    env_file: str | None,
    as_json: bool,
) -> None:
    """Run a list of commands, each on a GPU that has room for it.

    FILE has one shell command on each line, and each line is a job. Without FILE, or with -, the list is read
    from stdin. A line may begin with its own --memory, --request, --priority, --label or --time-limit.

    While the batch runs, `gpu-share status` shows it, `set` pauses it and `cancel` stops it.
    The exit status is 0 only if every job succeeded. A batch that is cancelled ends by SIGTERM.

    \b
        gpu-share batch pages.txt --memory 3GiB
    """
    if policy and ray:
        raise click.UsageError("with --ray, Ray chooses the node; drop --policy")
    if file == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError("name a file of commands, or pipe them in")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # before any job starts, too, Ctrl-C is not status 1
    planner = Planner(memory, env_file, sharing)
    log.setLevel(planner.settings.log_level.upper())
    log.addFilter(_once())
    _options.warn_of_unused_overrides(planner.settings)
    jobs = joblist.read(file)
    if not jobs:
        log.warning("the list has no commands")
    # A job that runs alone gains nothing from a tighter cap, and might have to run twice.
    executor = _executor(ray, planner, policy, reruns=retry_oom and width != 1 and len(jobs) > 1)
    source = "stdin" if file == "-" else file
    capped = scheduler.check(jobs, source, planner, executor)
    for mistake in itertools.islice(rules.mistaken_overrides(planner.settings), _MOST_MISTAKES):
        log.warning("a job that starts this program will fail: %s", mistake)
    folder = Path(logs or _default_logs(file))
    if dry_run:
        succeeded = to_skip(folder) if resume else set()
        _print_forecasts(preview.forecasts(jobs, planner, succeeded, is_local=ray is None), as_json=as_json)
        return
    width = width or executor.width(capped=capped)
    if not capped and min(width, len(jobs)) > executor.width(capped=False):
        log.info(
            "the jobs that have no cap run side by side, and may take each other's memory; give them --memory"
        )
    with Journal(folder, resume=resume) as journal:
        executor.take_over(journal.folder)
        on_failure = scheduler.OnFailure(retry_oom, retries, fail_fast)
        batch = scheduler.Scheduler(jobs, planner, executor, journal, on_failure, width)
        with (
            display.progress(batch) as show,
            remote.reachable(batch, source, folder, planner.settings) as exchange,
        ):
            batch.run(show, exchange)
    _conclude(batch, journal.folder, as_json=as_json)


def _executor(address: str | None, planner: Planner, policy: str | None, *, reruns: bool) -> Executor:
    if address is None:
        local = LocalExecutor(planner.settings, policy=policy or "spread")
        planner.learn = functools.partial(local.learn, is_rerun_if_refused=reruns)
        return local
    from gpu_share._ray.executor import RayExecutor

    return RayExecutor(address)


def _default_logs(file: str) -> str:
    is_plain = (
        file != "-" and os.path.isfile(file) and not file.startswith(("/dev/fd/", "/dev/stdin", "/proc/"))
    )
    return f"{file}.logs" if is_plain else _LOGS_FOR_A_PIPE


def _once() -> Callable[[logging.LogRecord], bool]:
    """What holds for all jobs, such as having no GPU, is said for the first only."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return len(said) > count or record.module == "display"

    return is_new


def _print_forecasts(forecasts: Iterable[preview.Forecast], *, as_json: bool) -> None:
    def row(each: preview.Forecast) -> list[str]:
        cap = " or ".join(map(megabytes, each.caps)) or each.memory or ("-" if each.skipped else "none")
        # A pipe gets all of the command, for grep.
        shown = short_command(each.command) if sys.stdout.isatty() else each.command
        return [str(each.line), cap, shown, each.reason]

    if as_json:
        click.echo(json.dumps({"jobs": [each._asdict() for each in forecasts]}))
    else:
        click.echo(table(["Line>", "Cap MiB>", "Command", "Why"], list(map(row, forecasts))))


def _conclude(batch: scheduler.Scheduler, folder: Path, *, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a folder's name need not be in the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        click.echo(json.dumps(display.as_json(batch, folder)) if as_json else display.summary(batch, folder))
    except OSError as error:
        log.error("cannot print the summary: %s; the logs and the state are in %s", error.strerror, folder)
        launching.exit_like(-batch.signals[0] if batch.signals else 1)  # Python would try to flush it again
    finally:
        if batch.signals:
            launching.exit_like(-batch.signals[0])
    if batch.error:
        log.error("%s", batch.error)
    sys.exit(0 if batch.complete and not batch.error else 1)
