"""Setting values in a user's `.env` file, for `--write-env`."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from gpu_share import _text
from gpu_share._errors import SettingsError
from gpu_share._output import check_writable, edit_in_place
from gpu_share._settings.env_file import LARGEST_FILE
from gpu_share._sizes import parse_size

_OTHER_KINDS = (".py", ".json", ".yaml", ".yml", ".toml", ".xml")
_VALUE = r"""[ \t]*(?:=[ \t]*(?:"[^"]*"|'[^']*'|[^#\r\n]*?))?(?=[ \t]*(?:#|\r|\n|$))"""


def check(path: Path) -> None:
    """Refuse, before the run, a file that could not or should not be edited after it."""
    check_writable(path, "--write-env", in_place=True)
    if path.suffix.lower() in _OTHER_KINDS:
        raise SettingsError(f"--write-env {path} is not a file of KEY=value lines; name one such as .env")
    if path.exists():
        _text.read_text(path, limit=LARGEST_FILE, what="the --write-env file")
        edited(path.read_bytes(), {})


def write(
    path: Path, settings: Mapping[str, str], environ: Mapping[str, str], *, keep_larger: bool = False
) -> list[str]:
    """Set the values, and say what was done. With `keep_larger`, no size in the file is lowered."""
    told: list[str] = []

    def edit(data: bytes) -> bytes:
        """It runs under the file's lock, so two at once cannot lose the larger."""
        before, changes = _values(data), {}
        for key, value in settings.items():
            old = before.get(key) or value
            if keep_larger and _is_larger(old, value):
                told.append(f"Kept {key}={old} in {path}, which is more than {value}")
            else:
                changes[key] = value
                told.append(f"Set {key}={value} in {path}" + (f" (it was {old})" if old != value else ""))
        return edited(data, changes)

    if settings:
        edit_in_place(path, edit)
    exported = {name.upper() for name, value in environ.items() if value.strip()}
    outranking = exported & {name for key in settings for name in (key, key.partition("__")[0])}
    return told + [
        f"{name} is set in the environment, which wins over {path}; unset it" for name in sorted(outranking)
    ]


def _is_larger(one: str, other: str) -> bool:
    try:
        return parse_size(one) > parse_size(other)
    except ValueError:
        return False


def _values(data: bytes) -> dict[str, str | None]:
    bindings = parse_stream(io.StringIO(_text.decode(data)))
    return {each.key.upper(): each.value for each in bindings if each.key}


def edited(data: bytes, settings: Mapping[str, str]) -> bytes:
    """`data` with `settings` replaced in place or added. All else stays, down to encoding and line ends."""
    text = _text.decode(data, keep_line_ends=True)
    if "\0" in text:
        raise SettingsError(
            "the --write-env file holds NUL bytes, as UTF-16 does that is damaged or lacks its byte order mark; "
            "save it again as UTF-8"
        )
    pieces, missing = [], dict(settings)
    for binding in parse_stream(io.StringIO(text, newline="")):
        piece, key = binding.original.string, (binding.key or "").upper()
        if key in settings:
            piece = re.sub(re.escape(key) + _VALUE, f"{key}={settings[key]}", piece, count=1, flags=re.I)
            missing.pop(key, None)
        pieces.append(piece)
    text = "".join(pieces)
    newline = "\r\n" if "\r\n" in text else "\n"
    if missing and text and not text.endswith(("\n", "\r")):
        text += newline
    return _text.encode_like(
        data, text + "".join(f"{key}={value}{newline}" for key, value in missing.items())
    )
