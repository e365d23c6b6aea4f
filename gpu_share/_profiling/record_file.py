"""Records on disk: one JSON document, always replaced whole, so that a reader never meets half of one."""

import contextlib
import dataclasses
import functools
import json
import re
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from gpu_share._errors import SettingsError
from gpu_share._profiling.output import check_writable, replacing
from gpu_share._profiling.record import Record
from gpu_share._sizes import MIB
from gpu_share._text import decode, read_text

FORMAT = "gpu-share-profile"
VERSION = 1
LARGEST = 256 * MIB
_LARGEST_NUMBER = 1 << 62

_T = TypeVar("_T")
_hints = functools.cache(typing.get_type_hints)


def document(record: Record) -> dict[str, Any]:
    """The record as plain data that shares nothing with it."""
    return {"format": FORMAT, "version": VERSION, **plain(record)}


def check(path: Path) -> None:
    """Refuse a place for a record where it could not be written, or would destroy anything but a record."""
    check_writable(path, "--record")
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = decode(file.read(MIB))
        if start and not re.search(rf'"format"\s*:\s*"{FORMAT}"', start):
            raise SettingsError(f"--record {path} exists and is not a profile record; name another file")


def save(data: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        # In pieces, unlike `dumps`, which would hold up the sampling thread until it had finished.
        pieces = json.JSONEncoder(separators=(",", ":")).iterencode(data)
        file.writelines(piece.encode() for piece in pieces)


def load(path: Path) -> Record:
    text = read_text(path, limit=LARGEST, what="the record")
    cure = "name a file written by `gpu-share profile --record`"
    try:
        data = json.loads(text)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        version = typed(int, data.get("version"), "version")
        if version > VERSION:
            raise SettingsError(
                f"{path} is a version {version} record, and this gpu-share reads up to version {VERSION}; "
                "upgrade gpu-share"
            )
        return typed(Record, data, "record")
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not a profile record ({error}); {cure}") from None


def plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, which is slow on a million numbers."""
    if dataclasses.is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return value[:] if value and isinstance(value[0], (int, float)) else [plain(item) for item in value]
    return value


def typed(kind: type[_T], value: Any, where: str) -> _T:
    """Undo `plain`, checking each value against its annotation. Unknown keys are ignored."""
    return typing.cast(_T, _checked(kind, value, where))


def _checked(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _checked(arguments[0], value, where)
    expected = dict if dataclasses.is_dataclass(kind) else origin or kind
    if type(value) is not expected:
        raise ValueError(f"{where} should be of type {expected.__name__}")
    if kind is int or (origin is list and arguments[0] is int):
        _check_numbers([value] if kind is int else value, where)
        return value
    if origin is list:
        return [_checked(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _checked(arguments[1], item, f"{where}[{key[:60]!r}]") for key, item in value.items()}
    if expected is dict:
        return kind(**{k: _checked(hint, value.get(k), f"{where}.{k}") for k, hint in _hints(kind).items()})
    return value


def _check_numbers(values: Any, where: str) -> None:
    if values and (set(map(type, values)) != {int} or min(values) < 0 or max(values) > _LARGEST_NUMBER):
        raise ValueError(f"{where} should hold whole numbers from 0 to 2^62")
