"""Loading the library and calling the functions of src/hooks/control.c."""

import atexit
import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _driver
from ._types import DeviceUse, Unavailable

if TYPE_CHECKING:
    import ctypes

_STATE = struct.Struct("=7Q")
_NONE = 2**64 - 1

# The function behind `may_look`, which is called too often to be looked up each time.
_attached: list[Any] = []


def attach(folder: str, programs: Sequence[str]) -> None:
    """Have the guard follow the page in `folder`, and load it from there unless one is in place."""
    import ctypes  # not needed by a process that only starts guarded children

    try:
        library = _loaded() or ctypes.CDLL(os.path.join(folder, _driver.NAME))
    except OSError as error:
        raise Unavailable(f"the guard cannot be loaded ({error})") from error
    if not hasattr(library, "gpu_share_attach_v1"):
        raise Unavailable(
            "the CUDA driver was loaded before the guard; call gpu_share.apply() before importing "
            "a framework or starting NVML, or start the program with `gpu-share run`",
            too_late=True,
        )
    if library.gpu_share_attach_v1(os.fsencode(folder), ",".join(programs).encode()) != 0:
        raise Unavailable("the guard in this process cannot read the limits; use one version of gpu-share")
    _attached[:] = [_function("gpu_share_thread_may_look_v1", ctypes.c_bool)]
    _redirect_ctypes()
    # Whoever asks for NVML by its name from now on gets the view. There is none where NVML is missing.
    with contextlib.suppress(OSError):
        if not _loaded(_driver.NVML):
            ctypes.CDLL(os.path.join(folder, _driver.NVML))


def is_too_late() -> bool:
    """Whether this process has loaded the driver without the guard."""
    library = _loaded()
    return library is not None and not hasattr(library, "gpu_share_attach_v1")


@functools.lru_cache(None)
def _redirect_ctypes() -> None:
    """The driver's full path would lead past the guard, and the preloaded library is not in this process."""
    _intercept_driver_load(lambda path: _driver.NAME if os.path.exists(path) else path)


def before_driver_load(check: Callable[[], object]) -> None:
    """Call `check` whenever the program is about to open the driver through ctypes."""
    _intercept_driver_load(lambda path: (check(), path)[1])


def _intercept_driver_load(instead: Callable[[str], str]) -> None:
    import ctypes

    original = vars(ctypes)["_dlopen"]

    def dlopen(path: Any, mode: int = 0) -> Any:
        is_driver = path and os.path.basename(os.fsdecode(path)).startswith("libcuda.so")
        is_question = path == _driver.NAME and mode & os.RTLD_NOLOAD
        return original(instead(path) if is_driver and not is_question else path, mode)

    vars(ctypes)["_dlopen"] = dlopen


def hold_back(device: int, size: int) -> None:
    """Tell the guard what the allocators leave to the context and libraries, which is then not shown as free."""
    import ctypes

    _function("gpu_share_hold_back_v1", None)(device, ctypes.c_int64(size))


def awaits_room(device: int) -> bool:
    """Whether this process holds less than its cap on a GPU, and would wait for the rest. Do not ask NVML then."""
    return _says("gpu_share_awaits_room_v1", device)


def settle_refusal(device: int) -> bool:
    """Tell the guard that the program has got an out-of-memory error. True if the guard has counted that refusal."""
    return _says("gpu_share_settle_refusal_v1", device)


def is_away() -> bool:
    """Whether this process is swapped or parked, so that a driver call may have to wait for room."""
    return _says("gpu_share_is_away_v1")


def _says(name: str, *arguments: int) -> bool:
    """False without the guard."""
    import ctypes

    return hasattr(_loaded(), name) and bool(_function(name, ctypes.c_bool)(*arguments))


def memory_if_away(device: int) -> tuple[int, int] | None:
    """The free and total bytes that CUDA would give, if this process has left the card."""
    import ctypes

    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ask = _function("gpu_share_memory_if_away_v1", ctypes.c_bool)
    return (free.value, total.value) if ask(device, ctypes.byref(free), ctypes.byref(total)) else None


def note_need(device: int, size: int) -> None:
    """Put on the page what the process has needed: its use, without what its allocators only cached."""
    import ctypes

    _function("gpu_share_note_need_v1", None)(device, ctypes.c_int64(size))


def note_exit_status_in(path: str) -> None:
    """Have the guard write this process's exit status to a new file. See src/hooks/ending.c."""
    with contextlib.suppress(AttributeError):  # the guard of an enclosing job may be an older one
        _function("gpu_share_note_ending_v1", None)(os.fsencode(path))


def note_mistake_told() -> None:
    """This process has printed what is wrong with its settings, so the guard need not. See src/hooks/start.c."""
    with contextlib.suppress(AttributeError):  # there is no guard, or an older one
        _function("gpu_share_note_mistake_told_v1", None)()


def add_cache(library: str | None) -> int:
    """Have the guard ask for a cache whose code is in `library`. Returns its bit's number, or -1."""
    import ctypes

    return int(_function("gpu_share_add_cache_v1", ctypes.c_int)(library and library.encode()))


def shortages(milliseconds: int) -> Iterator[int]:
    """The bits of the caches that the guard waits for, or 0 when the time is up. Going on says they are freed."""
    import ctypes

    wait = _function("gpu_share_await_shortage_v1", ctypes.c_uint64)
    while True:
        yield wait(milliseconds)


def may_look() -> bool:
    """For our own threads, whose driver calls then do not count as work. False while the process rests."""
    if not _attached or _attached[0]():
        return True
    _announce_exit()
    return False


@functools.lru_cache(None)
def _announce_exit() -> None:
    """Registered this late, it runs before the frameworks' handlers, whose driver calls must not wait long for room."""
    atexit.register(_function("gpu_share_expect_exit_v1", None))


def _function(name: str, result: Any) -> Any:
    function = getattr(_loaded(), name)
    function.restype = result
    return function


def state(device: int) -> DeviceUse | None:
    """The guard's figures for a visible GPU, or None if it is not loaded or CUDA has not started."""
    import ctypes

    library = _loaded()
    if library is None or not hasattr(library, "gpu_share_state_v1"):
        return None
    answer = ctypes.create_string_buffer(_STATE.size)
    if library.gpu_share_state_v1(device, answer) != 0:
        return None
    total, limit, used, job_used, job_limit, measured, refusals = _STATE.unpack(answer.raw)
    return DeviceUse(
        total=total,
        limit=None if limit == _NONE else limit,
        used=used,
        job_used=None if job_limit == _NONE else job_used,
        job_limit=None if job_limit == _NONE else job_limit,
        measured=bool(measured),
        refusals=refusals,
    )


def _loaded(name: str = _driver.NAME) -> "ctypes.CDLL | None":
    """What answers to a library's name in this process, be it ours or the real one."""
    import ctypes

    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no RTLD_NOLOAD
        return None
