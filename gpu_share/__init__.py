"""GPU memory caps that hold as nvidia-smi shows them, set at run time."""

# This file runs at every interpreter start that has a GPU_SHARE_ variable, so its names load on first use.
from gpu_share import _process as _process  # notes the starting folder before the program can leave it

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_share._errors import GpuShareError, NotEnforcedError, OversubscriptionError, SettingsError

_HOMES = {
    "GpuShareError": "_errors",
    "NotEnforcedError": "_errors",
    "NotEnforcedWarning": "_errors",
    "OversubscriptionError": "_errors",
    "SettingsError": "_errors",
    "Settings": "_settings",
    "apply": "_api",
    "available": "_api",
    "limit": "_api",
    "report": "_api",
    "trim": "_api",
    "scratch": "_api",
    "profile": "_profiling",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpu_share' has no attribute {name!r}")
    return getattr(__import__(f"gpu_share.{_HOMES[name]}", fromlist=[name]), name)
