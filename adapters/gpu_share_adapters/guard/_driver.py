"""Where the dynamic loader would find the NVIDIA driver, worked out without loading it."""

import os
import struct
from collections.abc import Iterable, Iterator

NAME = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"

_CACHE = "/etc/ld.so.cache"
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_CACHE_HEADER = struct.Struct("=20sI24x")  # magic, number of entries
_CACHE_ENTRY = struct.Struct("=4xII12x")  # offsets of the name and of the path


def find(folders: Iterable[str], like: str) -> str | None:
    """The first driver, in `folders` or the system's places, built for the same processor as `like`."""
    wanted = _architecture(like)
    return next((os.path.abspath(path) for path in _places(folders) if _architecture(path) == wanted), None)


def cached_paths(cache: bytes) -> list[str]:
    """The driver's paths in the contents of ld.so.cache, preferred first. A damaged cache has none."""
    name = NAME.encode() + b"\0"
    start = cache.find(_CACHE_MAGIC)  # before glibc 2.32 a table in an older format comes first
    if start < 0 or name not in cache:
        return []
    cache = cache[start:]
    try:
        _, count = _CACHE_HEADER.unpack_from(cache)
        entries = _CACHE_ENTRY.iter_unpack(cache[_CACHE_HEADER.size :][: count * _CACHE_ENTRY.size])
        paths = [path for key, path in entries if cache.startswith(name, key)]
        return [os.fsdecode(cache[path : cache.index(b"\0", path)]) for path in paths]
    except (struct.error, ValueError):
        return []


def _places(folders: Iterable[str]) -> Iterator[str]:
    yield from (os.path.join(folder, NAME) for folder in folders)
    yield from cached_paths(_read(_CACHE))
    for folder in (f"/usr/lib/{os.uname().machine}-linux-gnu", "/lib64", "/usr/lib64", "/lib", "/usr/lib"):
        yield os.path.join(folder, NAME)


def _architecture(path: str) -> bytes:
    """The ELF magic, word size, byte order and processor: a 32-bit driver often lies beside ours."""
    header = _read(path, 20)
    return header[:6] + header[18:]


def _read(path: str, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""
