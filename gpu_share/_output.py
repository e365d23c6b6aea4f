"""Writing the user's files so that a failure loses nothing, and showing their text so that it stays text."""

import contextlib
import os
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from gpu_share._errors import GpuShareError, SettingsError


def check_writable(path: Path, flag: str, *, in_place: bool = False) -> None:
    """Refuse now what would otherwise fail after hours of recording."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise SettingsError(f"{flag} {path} is not a regular file; name a file")
    if not target.parent.is_dir():
        raise SettingsError(f"{flag} {path}: there is no folder {target.parent}; create it first")
    needed = [target.parent] if not target.exists() else [target] if in_place else [target, target.parent]
    if not all(os.access(each, os.W_OK) for each in needed):
        raise SettingsError(f"{flag} {path} cannot be written by this user; name another file")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then take its place. A link is followed and the file's mode is kept.

    A new file is for this user alone, since records and plots show the profiled command's arguments.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise GpuShareError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def edit_in_place(path: Path, edit: Callable[[bytes], bytes]) -> None:
    """Change a small file. A replacement would lose its owner and links, and fail on a mounted file."""
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
            if sys.platform != "win32":  # two profiles may end together
                with contextlib.suppress(OSError):
                    os.lockf(file.fileno(), os.F_LOCK, 0)
            old = file.readall()
            _overwrite(file, len(old), edit(old))
    except OSError as error:
        raise GpuShareError(f"cannot write {path}: {error.strerror}") from None


def _overwrite(file: FileIO, size: int, data: bytes) -> None:
    """Grow the file first, so that a full disk is met before anything in it has changed."""
    tail = data[size:]
    try:
        while tail:
            tail = tail[file.write(tail) :]
        os.fsync(file.fileno())
    except OSError:
        file.truncate(size)
        raise
    file.seek(0)
    file.write(data)
    file.truncate(len(data))
    os.fsync(file.fileno())


def printable(text: str, longest: int | None = 300) -> str:
    """One line with no control characters, which a terminal would obey and XML forbids."""
    text = text if longest is None or len(text) <= longest else text[: longest - 3] + "..."
    return text if text.isprintable() else "".join(c if is_printable(c) else ascii(c)[1:-1] for c in text)


def is_printable(character: str) -> bool:
    """`str.isprintable`, and also every kind of space and the joiners that Persian words and emoji need."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200c\u200d"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """A list that is short enough for a message, and says how many it leaves out."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if names[most:] else shown


def table_lines(headings: Sequence[str], rows: Sequence[Sequence[str]], encoding: str) -> list[str]:
    """The headings' line, then one for each row. A heading that ends in `>` is aligned right.

    No cell is cut to the terminal's width, since half a UUID is of no use. Cells stay text, whatever another
    user put in them. Rich's own tables are far too slow for a history of 10,000 jobs.
    """
    from rich.cells import cell_len

    columns = []
    for heading, *cells in zip(headings, *rows, strict=True):
        texts = [heading.rstrip(">"), *(escaped(cell, encoding) for cell in cells)]
        widths = [len(text) if text.isascii() else cell_len(text) for text in texts]
        widest = max(widths)
        pad = str.rjust if heading.endswith(">") else str.ljust
        columns.append(
            [pad(text, len(text) + widest - width) for text, width in zip(texts, widths, strict=True)]
        )
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def escaped(text: str, encoding: str) -> str:
    """Escape what would steer a terminal, and what the output's encoding lacks."""
    shown = printable(text, longest=None)
    return shown if shown.isascii() else shown.encode(encoding, "backslashreplace").decode(encoding)
