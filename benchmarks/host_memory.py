"""What the RAM watcher costs, and how far a fast allocator gets past the limit.

    python benchmarks/host_memory.py [--seconds 90] [--runs 5]

Needs 4 GiB of free RAM. Each job is this file run again, in a role.
"""

import argparse
import mmap
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from gpu_share._host_memory import limit_this_process

MIB = 1 << 20
LIMIT = 1024 * MIB
BLOCK = 4 * MIB


def take(size: int, *, huge: bool = False) -> mmap.mmap:
    """Touch one byte a page, which is the fastest way to take memory."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    touch(block, 0, size)
    return block


def touch(block: mmap.mmap, start: int, size: int) -> None:
    block[start : start + size : mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)


def churn() -> None:
    while True:
        take(BLOCK).close()
        time.sleep(0.05)


def fork_workers(count: int, work: Callable[[], None] = churn) -> None:
    for _ in range(count):
        if os.fork() == 0:
            work()


def start_programs() -> None:
    while True:
        subprocess.run(["true"], check=True)
        time.sleep(0.1)


def holding(share: float, then: Callable[[], None], workers: int = 0) -> Callable[[], None]:
    def job() -> None:
        with take(int(LIMIT * share) // BLOCK * BLOCK):
            fork_workers(workers)
            print(flush=True)
            then()

    return job


def allocating(*, huge: bool) -> Callable[[], None]:
    """Prints the time and its own use after every block, until it is ended."""

    def job() -> None:
        own = psutil.Process().memory_info()
        blocks = []
        for count in range(1, 3 * LIMIT // BLOCK):
            blocks.append(take(BLOCK, huge=huge))
            print(time.monotonic(), own.rss - own.shared + count * BLOCK, flush=True)
        time.sleep(120)

    return job


def copying(workers_do: Callable[[], None]) -> Callable[[], None]:
    """The hardest case, since no process grows. Workers that allocate and free look the same from outside."""

    def job() -> None:
        size = 896 * MIB
        block = take(size)
        fork_workers(4, workers_do)
        time.sleep(3)
        for start in range(0, size, BLOCK):
            touch(block, start, BLOCK)
            print(time.monotonic(), size + start + BLOCK, flush=True)
        time.sleep(300)

    return job


STEADY = {
    "one process at 10% of the limit": holding(0.1, churn),
    "one process at 97% of the limit": holding(0.97, churn),
    "8 forked workers sharing 75% of it": holding(0.75, churn, workers=8),
    "ten programs started a second, at 90%": holding(0.9, start_programs),
}
RUNAWAY = {
    "4 KiB pages": allocating(huge=False),
    "huge pages": allocating(huge=True),
    "copy on write, idle workers": copying(signal.pause),
    "copy on write, allocating workers": copying(churn),
}


def start(role: str) -> "subprocess.Popen[str]":
    command = [sys.executable, __file__, "--role", role]
    pipes = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipes, stderr=pipes, text=True, start_new_session=True)


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def cost(role: str, seconds: float) -> str:
    with start(role) as job:
        assert job.stdout
        try:
            watcher = int(job.stdout.readline())
            job.stdout.readline()
            time.sleep(2)
            before, began = cpu_seconds(watcher), time.monotonic()
            time.sleep(seconds)
            share = (cpu_seconds(watcher) - before) / (time.monotonic() - began)
            return f"{share:.2%} of a core, {psutil.Process(watcher).memory_full_info().uss / MIB:.0f} MiB"
        finally:
            os.killpg(job.pid, signal.SIGKILL)


def overshoot(role: str) -> tuple[float, float]:
    """MiB past the limit when the job was ended, and the GiB a second at which it grew."""
    with start(role) as job:
        lines = job.communicate()[0].split("\n")[1:-1]
    if job.returncode != -signal.SIGKILL:
        sys.exit(f"{role}: the job was not ended; its status is {job.returncode}")
    (began, first), (ended, last) = (map(float, line.split()) for line in (lines[0], lines[-1]))
    return max(0, last - LIMIT) / MIB, (last - first) / (ended - began) / 1024 / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the RAM watcher's cost and overshoot.")
    parser.add_argument("--seconds", type=float, default=90, help="how long each steady job is measured")
    parser.add_argument("--runs", type=int, default=5, help="runs of each runaway job")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        limit_this_process(LIMIT)
        print(os.environ["_GPU_SHARE_HOST_JOB"].rpartition(",")[2].partition("-")[0], flush=True)
        return (STEADY | RUNAWAY)[options.role]()
    print(f"The watcher's cost under a limit of {LIMIT // MIB} MiB (target: below 1% of a core)")
    with ThreadPoolExecutor(len(STEADY)) as pool:
        for role, figure in zip(
            STEADY, pool.map(lambda each: cost(each, options.seconds), STEADY), strict=True
        ):
            print(f"  {role:40}{figure}", flush=True)
    print("Overshoot")
    for role in RUNAWAY:
        excess, rates = zip(*(overshoot(role) for _ in range(options.runs)), strict=True)
        figures = f"median {statistics.median(excess):.0f} MiB, worst {max(excess):.0f} MiB"
        print(f"  {role:40}{figures}, at {statistics.median(rates):.1f} GiB/s", flush=True)
    return None


if __name__ == "__main__":
    main()
