"""Warnings as a command shows them."""

import warnings


def without_source_lines() -> None:
    """Where in our source a warning was raised tells an operator nothing."""
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
