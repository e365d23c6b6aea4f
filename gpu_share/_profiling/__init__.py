"""The memory profiler. `agent` is on the start-up path of profiled programs, so nothing is imported here."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_share._profiling.tensors.block import profile

__all__ = ["profile"]


def __getattr__(name: str) -> object:
    if name != "profile":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpu_share._profiling.tensors.block import profile

    return profile
