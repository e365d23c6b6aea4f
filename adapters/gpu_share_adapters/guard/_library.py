"""Loading the library and calling the two functions of src/hooks/control.c."""

import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import _driver
from ._types import State, Unavailable

if TYPE_CHECKING:
    import ctypes

_STATE = struct.Struct("=7Q")
_NONE = 2**64 - 1


def attach(folder: str, programs: Sequence[str]) -> None:
    """Have the guard follow the page in `folder`, and load it from there unless one is in place."""
    import ctypes  # not needed by a process that only starts guarded children

    try:
        library = _loaded_driver() or ctypes.CDLL(os.path.join(folder, _driver.NAME))
    except OSError as error:
        raise Unavailable(f"the guard cannot be loaded ({error})") from error
    if not hasattr(library, "gpu_share_attach_v1"):
        raise Unavailable(
            "the CUDA driver was loaded before the guard; call gpu_share.apply() before importing "
            "a framework or starting NVML, or start the program with `gpu-share run`"
        )
    if library.gpu_share_attach_v1(os.fsencode(folder), ",".join(programs).encode()) != 0:
        raise Unavailable("the guard in this process cannot read the limits; use one version of gpu-share")


def state(device: int) -> State | None:
    """Ask the guard, if it is in place, about one GPU."""
    import ctypes

    library = _loaded_driver()
    if library is None or not hasattr(library, "gpu_share_state_v1"):
        return None
    answer = ctypes.create_string_buffer(_STATE.size)
    if library.gpu_share_state_v1(device, answer) != 0:
        return None
    total, limit, used, job_used, job_limit, measured, refusals = _STATE.unpack(answer.raw)
    return State(
        total=total,
        limit=None if limit == _NONE else limit,
        used=used,
        job_used=None if job_limit == _NONE else job_used,
        job_limit=None if job_limit == _NONE else job_limit,
        measured=bool(measured),
        refusals=refusals,
    )


def _loaded_driver() -> "ctypes.CDLL | None":
    """What answers to the driver's name in this process, be it the guard or the real one."""
    import ctypes

    try:
        return ctypes.CDLL(_driver.NAME, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no RTLD_NOLOAD
        return None
