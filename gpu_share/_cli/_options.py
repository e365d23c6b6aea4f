"""Options and sentences of help that several commands have."""

import click

from gpu_share import _ledger, _settings
from gpu_share._cli import _completion
from gpu_share._cli._parsed import parsed_by
from gpu_share._log import log
from gpu_share._settings import values

ABOUT_IDS = "`gpu-share status` shows the IDs. The first few characters of one are enough."

env_file = click.option(
    "--env-file", type=_completion.FILE, metavar="FILE", help="Read the settings from FILE instead of .env."
)
policy = click.option(
    "--policy",
    type=click.Choice(_ledger.POLICIES),
    help="Choose the GPU with the most room (spread), the one with the least room that is enough (pack), "
    "or each in turn.  [default: spread]",
)
room_timeout = click.option(
    "--timeout",
    type=parsed_by(values.timeout_flag),
    metavar="TIME",
    help="Give up if there is still no room after this long, such as 90s, 10m, 2h or never.",
)
job_ids = click.argument("ids", metavar="[ID]...", nargs=-1, shell_complete=_completion.job_ids)
job_labels = click.option(
    "--label",
    "labels",
    metavar="NAME",
    multiple=True,
    shell_complete=_completion.labels,
    help="Choose all your jobs and batches that have this label. May be repeated.",
)


def warn_of_unused_overrides(settings: _settings.Settings) -> None:
    for sentence in _settings.unused_overrides(settings):
        log.warning("%s", sentence)
