"""The ledger's stored format: one JSON object for each job that holds memory or waits for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpu_share._errors import GpuShareError

VERSION = 1
LARGEST = 1 << 18
POLICIES = ("spread", "pack", "round-robin")


class LedgerError(GpuShareError):
    """The ledger cannot be read or written."""


class NewerFormatError(ValueError):
    """A later gpu-share wrote the record."""


@dataclass(frozen=True)
class Record:
    """One job. Sizes are bytes by card UUID."""

    #: Its place in the queue.
    ticket: int
    #: While it waits, what it needs on each card that would do; then what it holds.
    sizes: dict[str, int]
    held: bool = False
    gpus: int = 1
    policy: str = "spread"
    #: The reservation that it draws on.
    parent: str | None = None
    #: When it began to wait or to hold, in seconds since 1970.
    since: float = 0
    command: str = ""
    user: str = ""
    uid: int = 0
    #: The process from which the job descends, and the PID namespace in which that number holds.
    pid: int | None = None
    namespace: int = 0
    #: Cards that memory outside the ledger keeps too full for it. It holds up nobody there.
    stalled: list[str] = field(default_factory=list)
    #: The memory outside the ledger when it was admitted.
    outside: dict[str, int] = field(default_factory=dict)
    #: Its use, as its launcher last measured it, for readers that cannot see its processes.
    used: dict[str, int] = field(default_factory=dict)
    #: The cap of each of its processes, where that is less than it holds. Stored only if there is one.
    process_caps: dict[str, int] = field(default_factory=dict)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _is_sizes(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_count, value.values()))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


_CHECKS: dict[str, Callable[[Any], bool]] = {
    "ticket": _is_count,
    "sizes": _is_sizes,
    "held": lambda value: isinstance(value, bool),
    "gpus": lambda value: _is_count(value) and value > 0,
    "policy": _is_text,
    "parent": lambda value: value is None or _is_text(value),
    "since": lambda value: type(value) in (int, float) and 0 <= value < 1e11,
    "command": _is_text,
    "user": _is_text,
    "uid": _is_count,
    "pid": lambda value: value is None or _is_count(value),
    "namespace": _is_count,
    "stalled": lambda value: isinstance(value, list) and all(map(_is_text, value)),
    "outside": _is_sizes,
    "used": _is_sizes,
    "process_caps": _is_sizes,
}


def encode(record: Record) -> bytes:
    """The record as it is stored."""
    stored = {key: value for key, value in vars(record).items() if value or key != "process_caps"}
    return json.dumps({"version": VERSION, **stored}).encode() + b"\n"


def decode(data: bytes) -> Record:
    """Read a stored record, or raise ValueError with its fault. Keys that we do not know are passed over."""
    found = {"process_caps": {}, **versioned(data)}
    for key, is_valid in _CHECKS.items():
        if key not in found or not is_valid(found[key]):
            raise ValueError(f"its {key!r} is missing or invalid")
    return Record(**{key: found[key] for key in _CHECKS})


def versioned(data: bytes) -> dict[str, Any]:
    """Read a JSON object of the version that we know."""
    if len(data) > LARGEST:
        raise ValueError(f"it is larger than {LARGEST:,} bytes")
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    if not isinstance(found, dict) or not _is_count(found.get("version")) or not found["version"]:
        raise ValueError("it has no version")
    if found["version"] > VERSION:
        raise NewerFormatError(f"it has format {found['version']}, and this gpu-share reads format {VERSION}")
    return found
