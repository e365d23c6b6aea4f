"""Which processes belong to a reservation."""

from collections.abc import Iterator

from gpu_share import _env
from gpu_share._os import proc


def carried(pid: int) -> list[str]:
    """The reservations named in the environment that a process started with."""
    return proc.variable(pid, _env.RESERVATIONS).split(",")


def carriers(name: str) -> Iterator[int]:
    """The processes that we may inspect which were started inside a reservation."""
    return (pid for pid in proc.pids() if name in carried(pid))


def has_gpu_driver(pid: int) -> bool:
    """Whether a process has loaded a GPU driver, without which it holds no GPU memory."""
    mapped = proc.read(f"/proc/{pid}/maps")
    return b"libcuda." in mapped or b"libhsa-runtime" in mapped
