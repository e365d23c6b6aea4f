"""The `ocrd-sauvola-binarize` command."""

from typing import Any

import click
from ocrd.decorators import ocrd_cli_options, ocrd_cli_wrap_processor

import gpu_share
from ocrd_sauvola.processor import SauvolaBinarize


@click.command()
@ocrd_cli_options
def main(*args: Any, **kwargs: Any) -> None:
    # The one line. It imports no framework and prints nothing on stdout, so --dump-json stays clean.
    # The size is only a default: the operator's GPU_SHARE_MEMORY_LIMIT outranks it.
    gpu_share.apply(memory_limit="2GiB")
    ocrd_cli_wrap_processor(SauvolaBinarize, *args, **kwargs)
