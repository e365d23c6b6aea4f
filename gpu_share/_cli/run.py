"""`gpu-share run`: place a command on a GPU, wait for room, and cap it."""

import os
import shlex
import signal
import sys

import click

from gpu_share import _caps, _devices, _ledger, _process, _settings
from gpu_share._cli import _options
from gpu_share._cli._card_filters import card_filters
from gpu_share._cli._sharing_options import sharing_options
from gpu_share._devices.filters import Filter
from gpu_share._devices.visibility import CUDA
from gpu_share._errors import GpuShareError
from gpu_share._job import launcher, launching, needs, recording
from gpu_share._job.admit import admit
from gpu_share._job.job import Job
from gpu_share._job.spec import JobSpec
from gpu_share._log import log
from gpu_share._os import stopping
from gpu_share._settings import Given, Settings
from gpu_share._supervisor import causes


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--memory",
    metavar="SIZE",
    help="The cap: the most memory that the job's processes may hold together on each GPU. "
    "Write a size (4GiB), a part of the GPU (25%), or auto to learn it from earlier runs.",
)
@click.option(
    "--host-memory", metavar="SIZE", help="The most RAM that the job may use. It is killed if it uses more."
)
@click.option(
    "--gpus", type=click.IntRange(1, 1024), metavar="N", help="How many GPUs the job gets.  [default: 1]"
)
@_options.policy
@_options.room_timeout
@click.option("--no-wait", is_flag=True, help="Fail at once if there is no room.")
@click.option(
    "--no-reserve",
    is_flag=True,
    help="Only cap the job. Do not choose a GPU for it, reserve memory or wait for room.",
)
@sharing_options
@card_filters
@_options.env_file
@click.argument("argv", metavar="COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    argv: tuple[str, ...],
    memory: str | None,
    host_memory: str | None,
    gpus: int | None,
    policy: str | None,
    timeout: float | None,
    no_wait: bool,
    no_reserve: bool,
    sharing: dict[str, Given],
    only: Filter,
    env_file: str | None,
) -> None:
    """Run COMMAND under a cap, on a GPU that has room for it.

    The cap is reserved for the job. If no GPU has that much room, the job waits for its turn.
    Without --memory, the cap comes from GPU_SHARE_MEMORY_LIMIT in the environment or in .env.

    The command may be in any language. It gets this terminal, stdin and signals, and gpu-share exits with its status.

    \b
        gpu-share run --memory 4GiB -- python train.py
    """
    placed = bool(gpus or policy or only != Filter())
    if no_wait and timeout is not None:
        raise click.UsageError("--no-wait and --timeout contradict each other; give one")
    if no_reserve and (placed or no_wait or timeout is not None or "memory_request" in sharing):
        raise click.UsageError(
            "--no-reserve chooses no GPU and never waits, so it cannot go with --gpus, --policy, --request, --timeout, "
            "--no-wait or a filter on GPUs; leave out one or the other"
        )
    settings = _load(argv, env_file, memory, host_memory, sharing)
    spec = JobSpec(
        settings,
        shlex.join(argv),
        reserve=False if no_reserve else True if placed or memory else None,
        gpus=gpus or (1 if placed else _usual_gpus(settings)),
        policy=policy or "spread",
        only=only,
        timeout=0 if no_wait else timeout,
    )
    if fault := launching.find_fault(argv[0]):
        log.error("%s", fault[1])
        recording.not_started(spec, 0, fault[1])
        sys.exit(fault[0])
    if not _ledger.rejoin():
        _options.warn_of_unused_overrides(settings)
        _say_if_uncapped(settings, spec.program, argv)
    with _admit(spec) as job:
        status = _run(argv, job)
    launching.exit_like(status)


def _load(
    argv: tuple[str, ...],
    env_file: str | None,
    memory: str | None,
    host_memory: str | None,
    sharing: dict[str, Given],
) -> Settings:
    given = {"job_limit": ("--memory", memory), "host_memory_limit": ("--host-memory", host_memory)}
    flags = {field: Given(text, flag) for field, (flag, text) in given.items() if text is not None}
    settings = _settings.load(
        program=_process.program_name(list(argv)), flags=flags | sharing, env_file=env_file
    )
    log.setLevel(settings.log_level.upper())
    return settings


class _ToldToEndError(GpuShareError):
    """A signal has come while the job waited for room."""

    def __init__(self, number: int) -> None:
        super().__init__(f"its wait was ended by {signal.Signals(number).name}")
        self.number = number


def _admit(spec: JobSpec) -> Job:
    """While we wait, Ctrl-C ends us as it ends any program. The history first learns that the job never ran."""

    def give_up(number: int, _: object) -> None:
        raise _ToldToEndError(number)

    heeded = [
        n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN
    ]
    try:
        for number in heeded:
            signal.signal(number, give_up)
        job = admit(spec)
        for number in heeded:  # a container's first process ignores a signal that has no handler
            signal.signal(
                number, (lambda got, _: sys.exit(128 + got)) if os.getpid() == 1 else signal.SIG_DFL
            )
    except _ToldToEndError as error:
        launching.exit_like(-error.number)
    return job


def _usual_gpus(settings: Settings) -> int:
    """A job that is capped only by overrides keeps all its cards, since its steps may choose among them."""
    if _caps.limits(settings) or settings.reserve or not needs.capped_programs(settings):
        return 1
    cards = _devices.allowed()
    can_share_a_job = all(card.total and not card.parent and card.vendor == cards[0].vendor for card in cards)
    return len(cards) if cards and can_share_a_job else 1


def _say_if_uncapped(settings: Settings, program: str, argv: tuple[str, ...]) -> None:
    """Most likely a forgotten flag, a `.env` in another folder, or a misspelt override."""
    if _caps.limits(settings) or not _devices.allowed():
        return
    if capped := needs.capped_programs(settings):
        if program not in stopping.SHELLS:  # the supervisor names those of a shell's steps that have no cap
            log.warning("%s has no cap: %s", program, causes.of_missing_override(program, capped))
    elif not (settings.host_memory_limit or settings.memory_request):
        if any(word.partition("=")[0] == "--memory" for word in argv):
            log.warning(
                "the command has no cap; a --memory after it is passed to it, so write that option before it"
            )
        else:
            log.warning("the command has no cap; give it one with --memory or GPU_SHARE_MEMORY_LIMIT")


def _run(argv: tuple[str, ...], job: Job) -> int:
    """Returns only for a command that cannot be started."""
    has_all = job.reservation and list(job.reservation.cards) == _devices.everything()
    if has_all and CUDA not in os.environ and job.settings.device_names == "auto":
        job.variables.pop(CUDA, None)  # there is nothing to hide
    try:
        job.spawn(argv, foreground=True)
    except OSError as error:
        status, message = launching.why_not_started(argv[0], error)
        log.error("%s", message)
        return status
    return launcher.see_through(job.running)
