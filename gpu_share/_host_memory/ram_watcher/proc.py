"""Reading processes from /proc. A process can vanish at any moment, so nothing here raises for that."""

import os
from collections.abc import Iterator

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


class Process:
    """One reading of /proc/PID/stat."""

    __slots__ = ("ended", "faults", "footprint", "forked", "name", "parent", "pid", "started")

    def __init__(self, pid: int, stat: bytes) -> None:
        head, _, tail = stat.rpartition(b")")  # the name may hold spaces and brackets
        fields = tail.split(None, 22)
        self.pid = pid
        self.name = head.partition(b"(")[2]
        self.ended = fields[0] in b"ZX" and int(fields[17]) <= 1  # other threads can outlive the first
        self.parent = int(fields[1])
        self.forked = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        self.faults = int(fields[7]) + int(fields[9])
        self.started = int(fields[19])
        self.footprint = (fields[20], fields[21])  # addresses mapped, and pages resident

    @property
    def identity(self) -> str:
        """The PID with the start time, which a later process with the same PID does not share."""
        return f"{self.pid}-{self.started}"


def read(path: str) -> bytes:
    """A small kernel file, or nothing where it is gone or denied."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 16)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def process(pid: int) -> Process | None:
    """The process, or None once it has ended."""
    stat = read(f"/proc/{pid}/stat")
    found = Process(pid, stat) if stat else None
    return None if found is None or found.ended else found


def identity(pid: int) -> str | None:
    """The identity of a running process."""
    found = process(pid)
    return found.identity if found else None


def pid_of(known: str) -> int:
    """The PID in an identity."""
    return int(known.partition("-")[0])


def is_running(known: str) -> bool:
    """Whether the process with this identity still runs."""
    return identity(pid_of(known)) == known


def ancestry(pid: int) -> Iterator[str]:
    """The identities of a process and its ancestors."""
    while found := process(pid):
        yield found.identity
        pid = found.parent


def pids() -> set[int]:
    """Every process that we can see."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def newest_pid() -> bytes:
    """Changes whenever a process or a thread starts, and is far cheaper than `pids`."""
    return read("/proc/loadavg").rpartition(b" ")[2]


def held(pid: int) -> int:
    """Bytes that a process holds, shared or not. Pages of files are left out: the kernel can drop those."""
    status = read(f"/proc/{pid}/status")
    resident = _total(status, b"RssAnon", b"RssShmem") if b"RssAnon" in status else _total(status, b"VmRSS")
    return resident + _total(status, b"VmSwap")


def share(pid: int) -> int | None:
    """Like `held`, with each page divided among its holders. The kernel walks every page for this."""
    rollup = read(f"/proc/{pid}/smaps_rollup")
    if not rollup:
        return None
    resident = _total(rollup, b"Pss_Anon", b"Pss_Shmem") if b"Pss_Anon" in rollup else _total(rollup, b"Pss")
    return resident + _total(rollup, b"SwapPss")


def machine_held() -> int:
    """Like `held`, for the whole machine and with each page counted once."""
    return _total(read("/proc/meminfo"), b"AnonPages", b"Shmem")


def _total(text: bytes, *names: bytes) -> int:
    values = (text.partition(b"\n" + name + b":")[2].partition(b"kB")[0] for name in names)
    return sum(int(value) for value in values if value) * 1024
