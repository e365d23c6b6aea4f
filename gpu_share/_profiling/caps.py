"""Recommended caps as settings: written into a `.env` file, or tried in a second run."""

import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from dotenv.parser import parse_stream

from gpu_share import _process, _settings, _text
from gpu_share._errors import SettingsError
from gpu_share._profiling import advice, recording
from gpu_share._profiling.output import check_writable, edit_in_place
from gpu_share._profiling.record import Record
from gpu_share._settings.env_file import LARGEST_FILE

_LIMIT = _settings.variable("memory_limit")
_GROWTH = _settings.variable("allow_growth")
_OTHER_KINDS = (".py", ".json", ".yaml", ".yml", ".toml", ".xml")
_VALUE = r"""[ \t]*(?:=[ \t]*(?:"[^"]*"|'[^']*'|[^#\r\n]*?))?(?=[ \t]*(?:#|\r|\n|$))"""


def variables(record: Record) -> dict[str, str]:
    """The settings for each recommended cap, per program. Programs without a name get the plain settings."""
    processes = record.programs()
    settings: dict[str, str] = {}
    # Names that differ only in signs share a key, and the last and largest cap holds.
    for program in sorted(advice.programs(record), key=lambda each: each.recommended_cap_mib or 0):
        if program.recommended_cap_mib:
            own = processes[program.name]
            suffix = f"__{_process.override_key(program.name)}" if own[0].named else ""
            settings[_LIMIT + suffix] = f"{program.recommended_cap_mib}MiB"
            if advice.needs_one_region(own):
                settings[_GROWTH + suffix] = "false"
    return settings


def check(path: Path) -> None:
    """Refuse, before the run, a file that could not or should not be edited after it."""
    check_writable(path, "--write-env", in_place=True)
    if path.suffix.lower() in _OTHER_KINDS:
        raise SettingsError(f"--write-env {path} is not a file of KEY=value lines; name one such as .env")
    if path.exists():
        _text.read_text(path, limit=LARGEST_FILE, what="the --write-env file")
        edited(path.read_bytes(), {})


def write(record: Record, path: Path, environ: Mapping[str, str]) -> list[str]:
    """Set the per-program caps in the file, and say what was done."""
    recommended = variables(record)
    # A plain setting would cap every other program that reads the file.
    settings = {key: value for key, value in recommended.items() if "__" in key}
    before = _values(path)
    if settings:
        edit_in_place(path, lambda data: edited(data, settings))
    told = [
        f"Set {key}={value} in {path}"
        + (f" (it was {old})" if (old := before.get(key) or value) != value else "")
        for key, value in settings.items()
    ]
    exported = {name.upper() for name, value in environ.items() if value.strip()}
    outranking = exported & {name for key in settings for name in (key, key.partition("__")[0])}
    told += [
        f"{name} is set in the environment, which outranks {path}; unset it" for name in sorted(outranking)
    ]
    if cap := recommended.get(_LIMIT):
        told.append(f"Left out a program without a name, such as `python -c`: it needs {_LIMIT}={cap}")
    return told or [f"No program has a recommended cap, so {path} was left as it is."]


def _values(path: Path) -> dict[str, str | None]:
    text = _text.read_text(path, limit=LARGEST_FILE, what="the --write-env file") if path.exists() else ""
    return {each.key.upper(): each.value for each in parse_stream(io.StringIO(text)) if each.key}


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


def verify(record: Record, plan: recording.Plan, environ: Mapping[str, str]) -> list[str]:
    """Run the command again as `gpu-share run` would, under the recommended caps. Returns what failed."""
    again = recording.record(replace(plan, tensors=False), None, {**environ, **variables(record)})
    caps = {program.name: program.recommended_cap_mib for program in advice.programs(record)}
    failures = [f"the command ended with status {again.exit_status}"] if again.exit_status else []
    if again.interrupted_by:
        failures.append("the second run was interrupted")
    for program in advice.programs(again):
        cap, peak = caps.get(program.name), program.gpu_peak_mib
        if cap and peak and peak > cap:
            failures.append(f"{program.name} reached {peak:,} MiB, above its cap of {cap:,} MiB")
    return failures
