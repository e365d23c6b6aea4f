"""The call of src/hooks/ending.c."""

import contextlib
import os

from ._library import _function


def note_in(path: str) -> None:
    """Have the guard write this process's exit status to a new file."""
    with contextlib.suppress(AttributeError):  # the guard of an enclosing job may be an older one
        _function("gpu_share_note_ending_v1", None)(os.fsencode(path))
