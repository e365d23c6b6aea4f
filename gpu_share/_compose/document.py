"""Looking into a Compose file, where any value may have any shape."""

from collections.abc import Mapping
from pathlib import Path

from gpu_share._compose import yaml_text
from gpu_share._settings.interpolation import InterpolationError, expand
from gpu_share._sizes import LONGEST_TEXT, MIB
from gpu_share._text import read_text

LARGEST_FILE = MIB


def documents(file: Path) -> list[object]:
    return yaml_text.load(read_text(file, limit=LARGEST_FILE, what="the Compose file"), str(file))


def at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def scalar(value: object, values: Mapping[str, str]) -> str:
    """A short scalar with its variables put in. One that Compose would refuse stays as written."""
    if not isinstance(value, str) or "\0" in value:
        return ""
    try:
        return expand(value[:LONGEST_TEXT], values.get).text
    except InterpolationError:
        return value[:LONGEST_TEXT]


def environment(body: object, values: Mapping[str, str]) -> dict[str, str | None]:
    """A service's `environment`, as a mapping or a list. A name alone has its value in `values`, or None."""
    given = at(body, "environment")
    pairs = (item.partition("=") for item in items(given) if isinstance(item, str))
    named = given if isinstance(given, dict) else {name: text if sign else None for name, sign, text in pairs}
    return {
        str(name): values.get(name) if text is None else scalar(text, values) for name, text in named.items()
    }
