"""When a file was made, which `os.stat` does not tell."""

import os
import sys
from collections.abc import Callable
from functools import cache

_AT_FDCWD, _STATX_BTIME = -100, 0x800


def of_file(path: str, inode: int) -> float | None:
    """Seconds since the epoch, or None before Linux 5.18. Raises OSError if the path has lost that file."""
    answer = _statx()(os.fsencode(path))
    if os.stat(path).st_ino != inode:
        raise FileNotFoundError(path)
    mask, seconds, nanoseconds = (
        int.from_bytes(answer[start:end], sys.byteorder) for start, end in ((0, 4), (80, 88), (88, 92))
    )
    return seconds + nanoseconds / 1e9 if mask & _STATX_BTIME else None


@cache
def _statx() -> Callable[[bytes], bytes]:
    """Loaded late, since most jobs have no shared memory."""
    try:
        import ctypes

        function = ctypes.CDLL(None).statx
    except (ImportError, AttributeError, OSError):
        return lambda _: b""

    def call(path: bytes) -> bytes:
        answer = ctypes.create_string_buffer(256)
        return b"" if function(_AT_FDCWD, path, 0, _STATX_BTIME, answer) else answer.raw

    return call
