"""Text files as people really save them."""

import codecs
import os

from gpu_share._errors import SettingsError
from gpu_share._sizes import spell

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(data: bytes) -> str:
    """The codec that reads `data`: by its byte order mark, else UTF-16 by its zeros, UTF-8, or Latin-1."""
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    if data[:2].count(0) == 1:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "latin-1"
    return "utf-8"


def decode(data: bytes) -> str:
    """Decode a file's bytes, with every kind of line ending as a newline."""
    return data.decode(encoding_of(data), "replace").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str], *, limit: int, what: str) -> str:
    """Read a text file of at most `limit` bytes. `what` names its role in errors, as in "the settings file"."""
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SettingsError(
            f"cannot read {what} {os.fspath(path)}: {error.strerror}; name a file that this user can read"
        ) from None
    if len(data) > limit:
        raise SettingsError(
            f"{what} {os.fspath(path)} is larger than {spell(limit)}; shorten it, or name the right file"
        )
    return decode(data)
