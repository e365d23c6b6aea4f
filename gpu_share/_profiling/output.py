"""Writing the user's files so that a failure loses nothing, and showing their text so that it stays text."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gpu_share._errors import GpuShareError, SettingsError


def check_writable(path: Path, flag: str) -> None:
    """Refuse now what would otherwise fail after hours of recording."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise SettingsError(f"{flag} {path} is not a regular file; name a file")
    if not target.parent.is_dir():
        raise SettingsError(f"{flag} {path}: there is no folder {target.parent}; create it first")
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise SettingsError(f"{flag} {path} cannot be written by this user; name another file")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then take its place. A link is followed and the file's mode is kept."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}")
    try:
        with open(draft, "wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise GpuShareError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def printable(text: str, longest: int = 300) -> str:
    """One line with no control characters, which a terminal would obey and XML forbids."""
    text = text if len(text) <= longest else text[: longest - 3] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
