"""The file through which simulated processes share their cards. It mirrors board/board.h."""

import ctypes
import fcntl
import mmap
import struct
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

MIB = 1 << 20
MAX_CARDS = 32
MAX_TENANTS = 256
NVML_MODES = ("works", "missing", "denied", "foreign", "unlisted", "unsized", "zero")
CHECKPOINT_CALLS = ("Lock", "Checkpoint", "Restore", "Unlock", "GetState", "GetRestoreThreadId")
_FLOCK = struct.Struct("hhqqi4x")


@dataclass(frozen=True)
class Card:
    """A simulated card. Sizes are MiB; CUDA reports `size - reserved`."""

    size: int
    reserved: int = 0
    others: int = 0
    name: str = "Simulated GPU"
    capability: tuple[int, int] = (8, 0)
    multiprocessors: int = 108
    mig: Sequence[int] = ()
    oversubscribes: bool = True
    pools: bool = True
    integrated: bool = False
    virtual_memory: bool = True
    exclusive: bool = False


@dataclass(frozen=True)
class Checkpoints:
    """How the checkpoint calls behave. `hanging` and `failing` hold names from CHECKPOINT_CALLS."""

    seconds_per_gib: float = 0
    ram: float = 1
    hanging: Sequence[str] = ()
    failing: Sequence[str] = ()


class _Card(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_char * 48),
        ("name", ctypes.c_char * 64),
        ("uuid_bytes", ctypes.c_uint8 * 16),
        *((name, ctypes.c_uint64) for name in ("total", "reserved", "others")),
        *((name, ctypes.c_int32) for name in ("parent", "capability", "multiprocessors")),
        *(
            (name, ctypes.c_int32)
            for name in ("oversubscribes", "pools", "integrated", "virtual_memory", "exclusive")
        ),
    )


class _Tenant(ctypes.Structure):
    _fields_ = (
        ("held", ctypes.c_uint64 * MAX_CARDS),
        ("contexts", ctypes.c_int32 * MAX_CARDS),
        ("taken", ctypes.c_int64),
    )


class _Board(ctypes.Structure):
    _fields_ = (
        ("card_count", ctypes.c_int32),
        ("nvml", ctypes.c_int32),
        ("context_cost", ctypes.c_uint64),
        ("module_cost", ctypes.c_uint64),
        *((name, ctypes.c_uint64) for name in ("transfer_ns_per_mib", "ram_per_mille")),
        *((name, ctypes.c_uint32) for name in ("hanging", "failing")),
        ("faulty_call", ctypes.c_char * 40),
        *((name, ctypes.c_int32) for name in ("fault_after", "fault_code")),
        ("cards", _Card * MAX_CARDS),
        ("tenants", _Tenant * MAX_TENANTS),
    )


class Board:
    """Creates the file, and reads or changes it while processes run."""

    def __init__(self, path: Path, cards: Sequence[Card], context: int, module: int, nvml: str) -> None:
        entries = [(card, -1) for card in cards]
        entries += [(_instance(card, size), at) for at, card in enumerate(cards) for size in card.mig]
        serial = zlib.crc32(bytes(path))  # so that machines which meet in one ledger do not share cards
        content = _Board(len(entries), NVML_MODES.index(nvml), context * MIB, module * MIB)
        content.cards[: len(entries)] = [_describe(at, serial, *entry) for at, entry in enumerate(entries)]
        path.write_bytes(bytes(content))
        self._path = path
        with path.open("r+b") as file:
            self._content = _Board.from_buffer(mmap.mmap(file.fileno(), 0))
        self.cards = self._content.cards[: len(entries)]

    def set_checkpoints(self, how: Checkpoints) -> None:
        self._content.transfer_ns_per_mib = round(how.seconds_per_gib * 1e9 / 1024)
        self._content.ram_per_mille = round(how.ram * 1000)
        self._content.failing = sum(1 << CHECKPOINT_CALLS.index(name) for name in how.failing)
        self._content.hanging = sum(1 << CHECKPOINT_CALLS.index(name) for name in how.hanging)

    def fail_once(self, call: str, code: int, after: int) -> None:
        self._content.faulty_call, self._content.fault_after = call.encode(), after
        self._content.fault_code = code

    def used(self, card: int) -> int:
        """Bytes in use on a card, by living processes and by `others`."""
        with self._path.open("rb") as file:
            tenants = enumerate(self._content.tenants)
            held = sum(
                each.held[card] for slot, each in tenants if each.taken and _alive(file.fileno(), slot)
            )
        return held + self.cards[card].others


def _alive(descriptor: int, slot: int) -> bool:
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 1 + slot, 1, 0))
    return _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK


def _instance(card: Card, size: int) -> Card:
    share = max(1, card.multiprocessors * size // card.size)
    return replace(card, size=size, reserved=0, others=0, multiprocessors=share, name=f"{card.name} MIG")


def _describe(index: int, serial: int, card: Card, parent: int) -> _Card:
    identity = uuid.UUID(f"{0xA0 + index:02x}5e11ed-0123-4567-89ab-{serial:08x}{index:04x}")
    major, minor = card.capability
    return _Card(
        uuid=f"{'GPU' if parent < 0 else 'MIG'}-{identity}".encode(),
        name=card.name.encode(),
        uuid_bytes=tuple(identity.bytes),
        total=card.size * MIB,
        reserved=card.reserved * MIB,
        others=card.others * MIB,
        parent=parent,
        capability=10 * major + minor,
        multiprocessors=card.multiprocessors,
        oversubscribes=card.oversubscribes,
        pools=card.pools,
        integrated=card.integrated,
        virtual_memory=card.virtual_memory,
        exclusive=card.exclusive,
    )
