"""Which processes belong to a reservation, from /proc.

Run as a program, this is the keeper: it holds a reservation's descriptor for processes that outlive
their launcher and have closed their own. So it imports nothing of ours.
"""

import os
import select
import sys
from collections.abc import Iterable, Iterator

# The names of the reservations that a process is inside, outermost first, and their ledger's folder.
RESERVATIONS = "_GPU_SHARE_RESERVATIONS"
LEDGER = "_GPU_SHARE_LEDGER"
HOST_NAMESPACE = 0xEFFFFFFC


def namespace() -> int:
    """This process's PID namespace, or 0 if /proc is absent or shows another."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino if os.readlink("/proc/self") == str(os.getpid()) else 0
    except OSError:
        return 0


def newest_pid() -> int:
    """The process ID given out last, or 0."""
    last = _read("/proc/loadavg").split()[-1:]
    return int(last[0]) if last and last[0].isdigit() else 0


def carried(pid: int) -> list[str]:
    """The reservations named in the environment that a process started with."""
    _, found, rest = (b"\0" + _read(f"/proc/{pid}/environ")).partition(f"\0{RESERVATIONS}=".encode())
    return rest.partition(b"\0")[0].decode(errors="replace").split(",") if found else []


def carriers(name: str, pids: Iterable[int] | None = None) -> Iterator[int]:
    """Those of `pids`, or of all processes that we may inspect, which were started inside a reservation."""
    return (pid for pid in (_numbers("/proc") if pids is None else pids) if name in carried(pid))


def ancestry(pid: int) -> list[int]:
    """A process, its parent, and so on; empty if there is no such process."""
    line: list[int] = []
    while pid and pid not in line and (fields := _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()):
        line.append(pid)
        pid = int(fields[1])
    return line


def open_files(pid: int) -> Iterator[str]:
    """The base names of the files that a process has open."""
    for descriptor in _numbers(f"/proc/{pid}/fd"):
        try:
            yield os.path.basename(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
        except OSError:
            continue


def has_gpu_driver(pid: int) -> bool:
    """Whether a process has loaded a GPU driver, without which it holds no GPU memory."""
    mapped = _read(f"/proc/{pid}/maps")
    return b"libcuda." in mapped or b"libhsa-runtime" in mapped


def _numbers(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _await_exit(pid: int) -> None:
    """Wait for the process to end, but no more than a second: it may exec and leave the job."""
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    except (OSError, AttributeError):
        select.select([], [], [], 0.05)
        return
    select.select([descriptor], [], [], 1)
    os.close(descriptor)


def _keep(name: str) -> None:
    # Look twice: a process shows no environment for a moment while it execs.
    while pid := next(carriers(name), 0) or next(carriers(name), 0):
        while name in carried(pid):
            _await_exit(pid)


if __name__ == "__main__" and os.fork() == 0:
    _keep(sys.argv[1])
