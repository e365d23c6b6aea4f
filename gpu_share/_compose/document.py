"""Looking into a Compose file, where any value may have any shape."""

import re
from collections.abc import Mapping
from pathlib import Path

from gpu_share._compose import yaml_text
from gpu_share._sizes import MIB
from gpu_share._text import read_text

LARGEST_FILE = MIB
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?(?:-([^}]*)|\?[^}]*))?\})")


def documents(file: Path) -> list[object]:
    return yaml_text.load(read_text(file, limit=LARGEST_FILE, what="the Compose file"), str(file))


def at(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def scalar(value: object, values: Mapping[str, str]) -> str:
    """A short scalar with its variables put in. One that is unset and has no default stays as written."""
    if not isinstance(value, str) or "\0" in value:
        return ""
    return _VARIABLE.sub(lambda m: values.get(m[1] or m[2]) or m[3] or m[0], value[:4096])


def environment(body: object, values: Mapping[str, str]) -> dict[str, str]:
    """A service's `environment`, as a mapping or a list. A name alone takes its value from `values`."""
    given = at(body, "environment")
    pairs = (item.partition("=") for item in items(given) if isinstance(item, str))
    named = given if isinstance(given, dict) else {name: text if sign else None for name, sign, text in pairs}
    return {
        str(name): values.get(name, "") if text is None else scalar(text, values)
        for name, text in named.items()
    }
