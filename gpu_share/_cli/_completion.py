"""What the Tab key offers beyond the names of commands and options, which click knows itself."""

import os
import re

import click
from click.shell_completion import CompletionItem

#: A path that the shell completes. Whoever uses it says what is wrong with it.
FILE = click.Path(readable=False)
# bash puts a word on the command line as it is, so one that would need quotes is not offered.
_PLAIN_WORD = re.compile(r"[\w.@%+/-]+")


def job_ids(context: click.Context, _: click.Parameter, begun: str) -> list[CompletionItem]:
    """zsh and fish show each ID with its label."""
    return [CompletionItem(id_, help=label) for id_, label in _own(context) if id_.startswith(begun)]


def labels(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    return sorted({label for _, label in _own(context) if label and label.startswith(begun)})


def _own(context: click.Context) -> list[tuple[str, str]]:
    """The ID and label of each of this user's jobs and batches. A fault is left for the command to report."""
    from gpu_share import _ledger, _settings
    from gpu_share._control import choosing
    from gpu_share._errors import GpuShareError

    try:
        known = choosing.everything(
            _ledger.Ledger(_settings.load(env_file=context.params.get("env_file")).state_dir)
        )
    except GpuShareError:
        return []
    own = (each for each in known if each.uid == os.geteuid() and _PLAIN_WORD.fullmatch(each.id))
    return [(each.id, each.label if _PLAIN_WORD.fullmatch(each.label) else "") for each in own]
