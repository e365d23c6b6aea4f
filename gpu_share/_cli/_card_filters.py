"""The options that choose among cards, shared by `run` and `devices`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from gpu_share._cli._parsed import parsed_by
from gpu_share._devices import AMD, NVIDIA, filters

_OPTIONS = (
    click.option(
        "--vendor", type=click.Choice([NVIDIA, AMD], case_sensitive=False), help="Only GPUs of this vendor."
    ),
    click.option("--name", metavar="TEXT", help="Only GPUs whose name contains TEXT."),
    click.option(
        "--min-capability",
        type=parsed_by(filters.parse_capability),
        metavar="X.Y",
        help="Only NVIDIA GPUs with at least this compute capability, such as 8.0.",
    ),
    click.option(
        "--framework",
        type=click.Choice(filters.FRAMEWORKS),
        help="Only GPUs that the installed build of this framework supports.",
    ),
)


def card_filters(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which receives them as one `Filter` named `only`."""

    @functools.wraps(function)
    def with_filter(
        vendor: str | None,
        name: str | None,
        min_capability: tuple[int, int] | None,
        framework: str | None,
        **others: Any,
    ) -> None:
        build = (framework, filters.built_for(framework)) if framework else None
        function(only=filters.Filter(vendor, name, min_capability, build), **others)

    decorated: Callable[..., None] = with_filter
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
