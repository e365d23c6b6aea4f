"""What one process, or the whole machine, holds of the RAM."""

from gpu_share._os.proc import numbers, read


def folder(pid: int) -> str:
    """Where /proc shows a process's memory and descriptors."""
    return _status(pid)[0]


def _status(pid: int) -> tuple[str, bytes]:
    """An ended main thread shows no memory. Any living thread shows all of it, under its unlisted /proc/TID."""
    status = read(f"/proc/{pid}/status")
    if b"\nVmRSS:" not in status:
        for thread in sorted(numbers(f"/proc/{pid}/task") - {pid}):
            if b"\nVmRSS:" in (other := read(f"/proc/{pid}/task/{thread}/status")):
                return f"/proc/{thread}", other
    return f"/proc/{pid}", status


def held(pid: int) -> tuple[int, int]:
    """Bytes that a process holds: private ones, also those that a fork still shares, and resident shared ones.

    Pages of files on disk are left out: the kernel can drop those.
    """
    status = _status(pid)[1]
    resident = _total(status, b"RssAnon" if b"RssAnon" in status else b"VmRSS")
    return resident + _total(status, b"VmSwap"), _total(status, b"RssShmem")


def most_held(pid: int) -> int:
    """About the most that `held` has come to, in all: the kernel keeps that only with the files' pages."""
    status = _status(pid)[1]
    return max(0, _total(status, b"VmHWM") - _total(status, b"RssFile"))


def share(pid: int) -> int | None:
    """The private bytes, with each page divided among its holders. The kernel walks every page for this."""
    where, status = _status(pid)
    rollup = read(f"{where}/smaps_rollup")
    if not rollup:
        return None
    if b"Pss_Anon" in rollup:
        return _total(rollup, b"Pss_Anon", b"SwapPss")
    return max(0, _total(rollup, b"Pss") - _total(status, b"RssShmem")) + _total(rollup, b"SwapPss")


def tells_shared_from_private() -> bool:
    """Before Linux 4.5 and in some sandboxes, `held` gives all that is resident as private."""
    return b"RssShmem" in read("/proc/self/status")


def machine_held() -> int:
    """The private bytes of the whole machine, with each page counted once."""
    return _total(read("/proc/meminfo"), b"AnonPages")


def machine_room() -> tuple[int, int]:
    """The machine's RAM, and how much of it could be had without swapping."""
    figures = b"\n" + read("/proc/meminfo")
    return _total(figures, b"MemTotal"), _total(figures, b"MemAvailable")


def machine_shared() -> int:
    """At least the shared bytes of the whole machine. Any that are swapped show only as used swap."""
    figures = read("/proc/meminfo")
    return _total(figures, b"Shmem", b"SwapTotal") - _total(figures, b"SwapFree")


def _total(text: bytes, *names: bytes) -> int:
    values = (text.partition(b"\n" + name + b":")[2].partition(b"kB")[0] for name in names)
    return sum(int(value) for value in values if value) * 1024
