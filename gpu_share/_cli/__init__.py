"""The `gpu-share` command. Each subcommand is the `command` of the module of its name, loaded when used."""

import contextlib
import errno
import gc
import importlib
import os
import sys
import warnings
from types import ModuleType
from typing import Any

import click

from gpu_share._errors import GpuShareError, SettingsError

_COMMANDS = (
    *("run", "batch", "profile", "status", "set", "release", "cancel"),
    *("history", "metrics", "devices", "show", "check", "compose"),
)
# What other queues have a command for.
_INSTEAD = {
    "pause": "to pause a batch, write `gpu-share set ID --jobs 0`",
    "resume": "a paused batch goes on after `gpu-share set ID --jobs N`, and one that has ended with `batch --resume`",
    **dict.fromkeys(("stop", "kill"), "to end a job or a batch, write `gpu-share cancel ID`"),
}
_WRITE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)


def _load(name: str) -> ModuleType:
    """Imports leave no garbage, and searching theirs for it, then and at the exit, is a fifth of a command's time."""
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _give_up_output(error: OSError) -> None:
    """Say what failed, and drop what stdout still buffers, or Python would report it again as it exits."""
    with contextlib.suppress(OSError):
        is_write = error.filename is None and error.errno in _WRITE_FAULTS
        fault = f"cannot write the output: {error.strerror}; send it elsewhere" if is_write else error
        click.echo(f"gpu-share: {fault}", err=True)
    with contextlib.suppress(OSError):
        sys.stdout.close()


def _refuse_empty(_: click.Context, option: click.Parameter, value: object) -> object:
    """It is most likely an unset shell variable, which must not leave a job uncapped."""
    if isinstance(value, str) and not value.strip():
        raise click.UsageError(f"{option.opts[-1]} is empty; give it a value, or leave it out")
    return value


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        if sys.stdout is None:
            # stdout is closed, and click would drop the output without a word. Writing to this fails with
            # EBADF. It is closed on exec, so a job's own stdout is still closed.
            sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
        try:
            return super().main(*arguments, **options)
        except OSError as error:
            _give_up_output(error)
            sys.exit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _INSTEAD and not ctx.resilient_parsing:
            ctx.fail(f"No such command {cmd_name!r}; {_INSTEAD[cmd_name]}. `gpu-share status` shows the IDs.")
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = _load(f"{__name__}.{cmd_name}").command
        for option in command.params if cmd_name in ("run", "batch") else ():
            if isinstance(option, click.Option) and option.name != "name":  # every card's name contains ""
                option.callback = _refuse_empty
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpuShareError as error:
            click.echo(f"gpu-share: {error}", err=True)
            ctx.exit(2 if isinstance(error, SettingsError) else 1)


@click.group(
    "gpu-share",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="`gpu-share COMMAND --help` describes a command and its options.",
)
@click.version_option(package_name="gpu-share")
def main() -> None:
    """Share GPUs between programs, by giving each a cap on its GPU memory.

    A cap is the most that nvidia-smi may show for a job. A job is a command and all the processes that it starts.

    \b
        gpu-share run --memory 4GiB -- python train.py   # run it under a cap
        gpu-share profile -- python train.py             # find the cap it needs
        gpu-share set --label pages.txt --jobs 0         # pause a batch; --jobs 4 lets it go on
    """
    # Where in our source a warning was raised tells an operator nothing.
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
