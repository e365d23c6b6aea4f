"""The options by which `run` and `batch` say how their jobs share a card over time."""

import functools
from collections.abc import Callable
from typing import Any

import click

from gpu_share._settings import Given

_OPTIONS = {
    "request": (
        "SIZE",
        "Reserve only this much of the cap. The job borrows the rest when it needs it, and may wait for it.",
    ),
    "idle": (
        "keep|trim|swap|park",
        "What a job gives back while it does not use the GPU: nothing (keep), or its caches (trim). "
        "With swap, its data also moves to host RAM when another job needs the room. "
        "With park, its CUDA context does too.  [default: keep]",
    ),
    "priority": ("N", "A job with a higher number gets room first, and its kernels run first.  [default: 0]"),
    "label": ("NAME", "A name for the job in status, history and metrics.  [default: the program's name]"),
    "time-limit": ("TIME", "Stop a job that has run this long, such as 90s, 10m or 2h."),
}
_FIELDS = {"request": "memory_request", "time-limit": "time_limit"}


def sharing_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options. The command gets those that were given as `sharing`, by their settings' fields."""

    @functools.wraps(command)
    def gathered(**options: Any) -> None:
        texts = {field: options.pop(field.replace("-", "_")) for field in _OPTIONS}
        given = {_FIELDS.get(flag, flag): Given(text, f"--{flag}") for flag, text in texts.items() if text}
        if (mps := options.pop("mps")) is not None:
            given["mps"] = Given("true", "--mps") if mps else Given("false", "--no-mps")
        command(sharing=given, **options)

    help_text = (
        "Use NVIDIA's MPS, so that your --mps jobs compute at the same time instead of taking turns on the GPU. "
        "A GPU fault in one of them fails them all."
    )
    click.option("--mps/--no-mps", default=None, help=help_text)(gathered)
    for field, (metavar, text) in reversed(_OPTIONS.items()):
        click.option(f"--{field}", metavar=metavar, help=text)(gathered)
    return gathered
