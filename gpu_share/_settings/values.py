"""Readers for the values that are not sizes. Each raises ValueError with the fault and its cure."""

import math
import os
import re
from collections.abc import Callable
from pathlib import Path

from gpu_share import _env, _process
from gpu_share._output import is_printable
from gpu_share._sizes import Amount, Limit, parse_amount, parse_limit, parse_size

_TRUE = ("true", "1", "yes", "on", "y", "t")
_FALSE = ("false", "0", "no", "off", "n", "f")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_LABEL = 100


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError("write true or false")
    return text.lower() in _TRUE


def one_of(*choices: str, **aliases: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        choice = aliases.get(text.lower(), text.lower())
        if choice not in choices:
            raise ValueError(f"write {', '.join(choices[:-1])} or {choices[-1]}")
        return choice

    return read


guard = one_of("auto", "on", "off", **dict.fromkeys(_TRUE, "on"), **dict.fromkeys(_FALSE, "off"))
nvml_view = one_of("cap", "card")
idle = one_of("keep", "trim", "swap", "park")
device_names = one_of("auto", "uuid", "index")
log_level = one_of("debug", "info", "warning", "error", "critical", warn="warning")


def fraction(text: str) -> float:
    if re.fullmatch(r"(?:[0-9]{1,9}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:e-[0-9]{1,2})?", text) and float(text) > 0:
        return float(text)
    if re.fullmatch(r"[0-9]+,[0-9]{1,30}", text):
        raise ValueError(f"the decimal sign is a point; write {text.replace(',', '.')}")
    raise ValueError(
        f"write a ratio above zero, such as 0.25; sizes and percents go in {_env.PREFIX}MEMORY_LIMIT"
    )


def duration(text: str) -> float:
    """Read `90`, `1.5s`, `10m`, `2h` or `1d` as seconds."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*([smhd]?)", text.strip().lower())
    if not match:
        raise ValueError("it is not a duration; write one such as 90, 10m or 2h")
    return float(match[1]) * _SECONDS[match[2]]


def duration_flag(text: str) -> float:
    """`duration` for click, which does not show the value itself."""
    try:
        return duration(text)
    except ValueError as error:
        raise ValueError(f"{text[:40]!r}{str(error).removeprefix('it')}") from None


def idle_after(text: str) -> float:
    if (seconds := duration(text)) < 0.05:
        raise ValueError("a job would count as idle between any two calls; write 0.05s or more")
    return seconds


def release_after(text: str) -> float | None:
    """`never` lets an override outrank a time that is set for all programs."""
    return None if text.lower() == "never" else idle_after(text)


def reserve_timeout(text: str) -> float | None:
    """`never` lets an override outrank a time that is set for all programs."""
    return None if text.lower() == "never" else duration(text)


def timeout_flag(text: str) -> float:
    """None would leave it to RESERVE_TIMEOUT, so here `never` is infinity."""
    return math.inf if text.lower() == "never" else duration_flag(text)


def time_limit(text: str) -> float | None:
    """`never` lets an override or a batch's line outrank a limit that is set for all."""
    if text.lower() == "never":
        return None
    if not (seconds := duration(text)):
        raise ValueError("the job would be stopped at its start; write a time such as 2h, or never")
    return seconds


def priority(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", text):
        raise ValueError(
            "write a whole number of up to nine digits, such as 10 or -5; higher is served first"
        )
    return int(text)


def label(text: str) -> str:
    if len(text) > _LONGEST_LABEL or not all(map(is_printable, text)):
        raise ValueError(f"write at most {_LONGEST_LABEL} printable characters")
    return text


def history(text: str) -> Path | str:
    if text.lower() in _TRUE:
        raise ValueError("the history is on unless this says off; write a file's name, or leave it out")
    return "off" if text.lower() in _FALSE else path(text)


def overhead(text: str) -> int | None:
    return None if text.lower() == "auto" else parse_size(text, zero=True)


def request(text: str) -> Limit:
    if text.lower().startswith("auto"):
        raise ValueError("write a size such as 1GiB, or leave it out: a cap of auto learns its request too")
    limit = parse_limit(text)
    if any((amount.ratio or 0) > 1 for _, amount in limit.entries):
        raise ValueError("that is more than the whole card; write 100% or less")
    return limit


def retention(text: str) -> Amount:
    if text.startswith("-"):
        raise ValueError("it cannot be negative; write 0, a size such as 1GiB, or a percent of the cap")
    amount = parse_amount(text, zero=True)
    if amount.ratio is not None and amount.ratio > 1:
        raise ValueError("a pool cannot keep more than the cap; write 100% or less")
    return amount


def path(text: str) -> Path:
    if "\0" in text:
        raise ValueError("it is not a path; write one without a NUL character")
    return Path(os.path.abspath(os.path.join(_process.STARTING_FOLDER, os.path.expanduser(text))))
