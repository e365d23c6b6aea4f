"""`gpu-share profile`: record a job's memory, recommend its caps, and find what it holds for nothing."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from gpu_share._cli._tables import line, table
from gpu_share._errors import SettingsError
from gpu_share._os import descriptors
from gpu_share._output import printable
from gpu_share._profiling import advice, caps, comparison, plot, record_file, recording, summary
from gpu_share._profiling.record import ProfileRecord
from gpu_share._settings import env_edit
from gpu_share._sizes import Amount, parse_amount

_FILE = click.Path(path_type=Path, readable=False)


@dataclass(frozen=True)
class _Options:
    command: tuple[str, ...]
    record: Path | None
    interval: int
    whole_card: bool
    duration: float | None
    tensors: bool
    verify: bool
    lean_context: bool
    write_env: Path | None
    keep_largest: bool
    plots: tuple[Path, ...]
    log_scale: bool
    load: tuple[Path, ...]
    compare: Path | None
    fail_on_increase: bool
    tolerance: str
    as_json: bool

    @property
    def plan(self) -> recording.ProfilePlan:
        return recording.ProfilePlan(
            list(self.command), self.interval, self.whole_card, self.tensors, self.duration, self.as_json
        )

    def say(self, *lines: str) -> None:
        """A command's stdout is its own, and so is that of --json."""
        for text in lines:
            click.echo(line(printable(text, 1000)), err=bool(self.command) or self.as_json)

    def show(self, title: str, rows: list[list[str]], *remarks: str) -> None:
        """Print a table, unless --json has its figures."""
        if not self.as_json:
            click.echo(title + table(rows[0], rows[1:]), err=bool(self.command))
            self.say(*remarks)


@click.command("profile", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.option(
    "-o",
    "--record",
    type=_FILE,
    help="Save the record of the run in this file.  [default: gpu-share-profile-TIME-PID.json]",
)
@click.option(
    "--interval",
    type=click.IntRange(1, 60_000),
    default=20,
    metavar="MS",
    help="Milliseconds between two measurements.  [default: 20]",
)
@click.option(
    "--all",
    "whole_card",
    is_flag=True,
    help="Record every process on the GPUs. Without a COMMAND, this goes on until Ctrl-C.",
)
@click.option(
    "--duration", type=float, metavar="SECONDS", help="With --all and no COMMAND, stop after this long."
)
@click.option(
    "--tensors", is_flag=True, help="Find PyTorch tensors that are kept for longer than they are needed."
)
@click.option("--verify", is_flag=True, help="Run COMMAND a second time, to test the recommended caps.")
@click.option(
    "--lean-context",
    is_flag=True,
    help="With --verify or --write-env, use the lower caps that GPU_SHARE_LEAN_CONTEXT=true allows. "
    "That setting can harm recursive kernels.",
)
@click.option(
    "--write-env",
    type=_FILE,
    help="Write the recommended caps and requests to this .env file. Its other lines are kept.",
)
@click.option(
    "--keep-largest", is_flag=True, help="With --write-env, never lower a cap that is already in the file."
)
@click.option(
    "--plot",
    "plots",
    type=_FILE,
    multiple=True,
    help="Draw the memory over time, to a .png, .svg or .html file. May be repeated.",
)
@click.option("--log-scale", is_flag=True, help="Plot memory on a logarithmic scale.")
@click.option(
    "--load",
    type=_FILE,
    multiple=True,
    help="Use this saved record instead of running anything. May be repeated.",
)
@click.option("--compare", type=_FILE, help="Compare with this earlier record.")
@click.option(
    "--fail-on-increase",
    is_flag=True,
    help="Exit with status 1 if a peak is higher than in the record of --compare.",
)
@click.option(
    "--tolerance",
    default="1%",
    show_default=True,
    metavar="SIZE",
    help="The increase that --fail-on-increase allows: a percent or a size.",
)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print the report as JSON. COMMAND's own stdout then goes to stderr.",
)
@click.pass_context
def command(context: click.Context, /, **given: Any) -> None:
    """Run COMMAND, and recommend a cap for it.

    This records the GPU memory and the RAM of the command and of all the processes that it starts.
    The exit status is the command's. If that is 0, and --verify or --fail-on-increase fails, it is 1.

    \b
        gpu-share profile --verify -- python train.py
    """
    options = _Options(**given)
    _check_combination(options)
    _check_files(options)
    tolerance = _tolerance(options.tolerance)
    baseline = record_file.load(options.compare) if options.compare else None
    if options.load[1:]:
        context.exit(int(not _use_several(options)))
    with _input_kept() if options.verify else contextlib.nullcontext():
        record, path, unsaved = _obtain(options, context)
    report = {"record": None if unsaved else str(path), **summary.as_data(record)}
    saved = [] if options.load or unsaved else [f"The record is in {path}"]
    options.show("", summary.table(record), *summary.remarks(record), *saved)
    for target in options.plots:
        plot.draw(record, target, log_scale=options.log_scale)
    passed = _use_caps(options, [record], report) and not unsaved
    if baseline is not None:
        compared = comparison.compare(baseline, record, tolerance)
        report["comparison"] = {"passed": compared.passed, **record_file.plain(compared)}
        passed = passed and (compared.passed or not options.fail_on_increase)
        options.show("\n", comparison.table(compared), *compared.doubts)
        if options.fail_on_increase:
            verdict = "passed" if compared.passed else "failed"
            options.say(f"--fail-on-increase {verdict}, with a tolerance of {tolerance}.")
    if options.as_json:
        click.echo(json.dumps(report, indent=2))
    if unsaved:
        click.echo(f"gpu-share: {unsaved}", err=True)
    context.exit((options.command and record.exit_status) or int(not passed))


def _check_combination(options: _Options) -> None:
    running = bool(options.command)
    rules = [
        (not (running or options.whole_card or options.load), "give a command after --, or --all, or --load"),
        (
            options.load and (running or options.whole_card or options.record),
            "--load reads a saved record, so it takes no command, --all or --record; leave one of them out",
        ),
        (
            options.load[1:] and (options.plots or options.compare),
            "--plot and --compare take one record; give one --load",
        ),
        (options.keep_largest and not options.write_env, "--keep-largest needs --write-env FILE"),
        (
            options.lean_context and not (options.verify or options.write_env),
            "--lean-context needs --verify or --write-env; to record with it, set GPU_SHARE_LEAN_CONTEXT=true",
        ),
        (options.tensors and not running, "--tensors needs a command; give one after --"),
        (options.verify and not running, "--verify needs a command; give one after --"),
        (
            options.verify and options.whole_card,
            "--verify can run only COMMAND again, and not the other programs on the GPU; leave out --all",
        ),
        (options.fail_on_increase and not options.compare, "--fail-on-increase needs --compare RECORD"),
        (
            options.duration is not None and (running or not options.whole_card),
            "--duration is for --all without a command; a command is recorded until it ends",
        ),
        (
            options.duration is not None and not options.duration > 0,
            f"--duration {options.duration} must be above zero; write seconds, such as 60",
        ),
    ]
    for broken, message in rules:
        if broken:
            raise SettingsError(message)


def _check_files(options: _Options) -> None:
    try:
        os.getcwd()
    except OSError:
        raise SettingsError("the current folder has been removed; change to another") from None
    for target in options.plots:
        plot.check(target)
    if options.write_env:
        env_edit.check(options.write_env)
    taken = {os.path.realpath(path) for path in (*options.load, options.compare) if path}
    for path in filter(None, (options.record, options.write_env, *options.plots)):
        if os.path.realpath(path) in taken:
            raise SettingsError(f"{path} is named twice, and would be overwritten; name another file")
        taken.add(os.path.realpath(path))


def _tolerance(text: str) -> Amount:
    try:
        return parse_amount(text, zero=True)
    except ValueError as error:
        raise SettingsError(f"--tolerance {text[:80]}: {error}") from None


@contextlib.contextmanager
def _input_kept() -> Iterator[None]:
    """Rewind stdin for a second run. Without its input the command would do no work, and any cap would pass."""
    try:
        mode = os.fstat(0).st_mode
    except OSError:  # it is closed
        mode = 0
    if stat.S_ISFIFO(mode) and descriptors.unread(0):  # CI runners give a pipe that is open but empty
        raise SettingsError(
            "--verify runs the command twice, and piped input can be read only once; "
            "save it to a file and write < FILE, or write < /dev/null if the command reads none"
        )
    start = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
    yield
    if start is not None:
        os.lseek(0, start, os.SEEK_SET)


def _obtain(options: _Options, context: click.Context) -> tuple[ProfileRecord, Path, str | None]:
    """The record, its file, and why it is not in that file if it is not."""
    if options.load:
        return record_file.load(options.load[0]), options.load[0], None
    path = options.record or Path(f"gpu-share-profile-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json")
    record_file.check(path)
    try:
        return recording.record(options.plan, path, os.environ), path, None
    except recording.NotSavedError as error:  # its summary is all that remains of the run
        return error.record, path, str(error)
    except recording.NotStartedError as error:
        click.echo(f"gpu-share: {error}", err=True)
        context.exit(error.status)


def _use_several(options: _Options) -> bool:
    """Each record's summary. A program's cap is the largest that any of them recommends."""
    records = [record_file.load(path) for path in options.load]
    pairs = list(zip(options.load, records, strict=True))
    report = {"records": [{"record": str(path), **summary.as_data(record)} for path, record in pairs]}
    for path, record in pairs:
        options.show(f"{line(str(path))}:\n", summary.table(record), *summary.remarks(record), "")
    passed = _use_caps(options, records, report)
    if options.as_json:
        click.echo(json.dumps(report, indent=2))
    return passed


def _use_caps(options: _Options, records: list[ProfileRecord], report: dict[str, Any]) -> bool:
    """Verify the recommended caps and write them, as asked. False if that could not be done."""
    if not (options.verify or options.write_env):
        return True
    # Ctrl-C is how a server ends well, so its caps may be written. But it never means "run again".
    if not all(each.complete for each in records) or (options.verify and records[0].interrupted_by):
        options.say("The command failed or was interrupted, so no caps are verified or written.")
        return False
    lean = options.lean_context and any(each.lean_cap_mib for r in records for each in advice.programs(r))
    if options.lean_context and not lean:
        options.say(
            "A lean context would save nothing here: it is on already, or gpu-share's guard is not in force."
        )
    which = "the caps for a lean context" if lean else "the recommended caps"
    variables = caps.variables(*records, lean=lean)
    if options.verify and not variables:
        options.say("No program has a recommended cap, so there is nothing to verify.")
    elif options.verify:
        options.say(f"Running again under {which}.")
        failures = caps.verify(records[0], options.plan, os.environ, lean=lean)
        report["verification"] = {"passed": not failures, "failures": failures, "lean_context": lean}
        if failures:
            options.say(f"{which[0].upper()}{which[1:]} do not hold: {'; '.join(failures)}. None is written.")
            return False
        options.say(f"Verified: the command finished under {which}.")
        options.say(*summary.lean_savings(records[0]) if lean else ())
    if options.write_env:
        options.say(*caps.write(variables, options.write_env, os.environ, keep_larger=options.keep_largest))
    return True
