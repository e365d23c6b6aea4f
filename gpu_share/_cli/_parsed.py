"""An option's type from one of our parsers."""

import functools
from collections.abc import Callable
from typing import TypeVar

import click

_Value = TypeVar("_Value")


def parsed_by(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """Older releases of click drop the words of a ValueError, and show only the value."""

    @functools.wraps(parse)
    def convert(text: str) -> _Value:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert
