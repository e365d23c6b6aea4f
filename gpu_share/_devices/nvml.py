"""The one gateway to NVML, which creates no CUDA context. A query that fails gives None."""

import os
import threading
from typing import Any

_lock = threading.Lock()
_library: Any = None
_failure: str | None = None
_started = False


def _after_fork() -> None:
    """Another thread may have held either lock at the fork, and the child starts NVML for itself."""
    global _lock, _started
    _lock, _started = threading.Lock(), False
    if _library is not None:
        _library.libLoadLock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _start() -> Any:
    global _library, _failure, _started
    with _lock:
        if not _started:
            _library, _failure = _load()
            _started = True
    return _library


def _load() -> tuple[Any, str | None]:
    try:
        import pynvml
    except ImportError:
        return None, "the nvidia-ml-py package is not installed"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return None, None if error.value in absent else f"NVML did not start: {error}"
    return pynvml, None


def failure() -> str | None:
    """Why NVML cannot be used. None if it can, or if the machine simply has no NVIDIA driver."""
    _start()
    return _failure


def attempt(query: str, *arguments: Any) -> tuple[Any, str | None]:
    """The answer of `nvml<query>`, or None and the reason."""
    library = _start()
    function = getattr(library, f"nvml{query}", None)
    if function is None:
        return None, _failure or "NVML does not have this query"
    try:
        answer = function(*arguments)
    except (library.NVMLError, UnicodeDecodeError) as error:
        code = getattr(error, "value", None)
        return None, NOT_SUPPORTED if code == library.NVML_ERROR_NOT_SUPPORTED else str(error)
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer, None


def ask(query: str, *arguments: Any) -> Any:
    """The answer of `nvml<query>`, or None."""
    return attempt(query, *arguments)[0]


NOT_SUPPORTED = "Not Supported"
MEMORY_V2 = 0x02000028
MIG_ENABLED = 1
COMPUTE_PROHIBITED = 2
COMPUTE_EXCLUSIVE = 3
