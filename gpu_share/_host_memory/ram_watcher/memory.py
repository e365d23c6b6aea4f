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


def held(pid: int) -> int:
    """Bytes that a process holds, shared or not. Pages of files are left out: the kernel can drop those."""
    status = _status(pid)[1]
    resident = _total(status, b"RssAnon", b"RssShmem") if b"RssAnon" in status else _total(status, b"VmRSS")
    return resident + _total(status, b"VmSwap")


def share(pid: int) -> int | None:
    """Like `held`, with each page divided among its holders. The kernel walks every page for this."""
    rollup = read(f"{folder(pid)}/smaps_rollup")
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
