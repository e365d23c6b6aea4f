"""The size and drawing time of an eight-hour record, and how analysis time grows. Needs no GPU.

The record is synthetic: four workers at 20 ms, whose RAM and live bytes change at every sample, and whose GPU
memory has a spike one sample long about every ten seconds. The traces are real, of PyTorch on small tensors.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_share._profiling import record_file
from gpu_share._profiling.record import Allocator, Gpu, Process, Record
from gpu_share._profiling.series import Series, keep_within_budget
from gpu_share._profiling.tensors.analysis import analyse
from gpu_share._profiling.tensors.hooks import Tracing

HOURS, INTERVAL_MS, WORKERS = 8, 20, 4
END_MS = HOURS * 3_600_000


def long_record() -> tuple[Record, list[tuple[Series, int, int]]]:
    """The record, and each GPU spike as (series, time, MiB)."""
    chance = random.Random(0).random
    gpu = Gpu("GPU-0", "Synthetic", 81_079, 912)
    record = Record(["synthetic"], "", INTERVAL_MS, duration_ms=END_MS, finished=True, gpus=[gpu])
    record.processes = [
        Process(n, f"worker-{n}", 0, END_MS, gpu={gpu.uuid: Series()}, allocators=[Allocator("torch", 0)])
        for n in range(WORKERS)
    ]
    spikes = []
    for ms in range(0, END_MS, INTERVAL_MS):
        total = 0
        for process in record.processes:
            held, series = 1000 * (process.pid + 1), process.gpu[gpu.uuid]
            if chance() < 0.002:
                held += 100 + int(chance() * 900)
                spikes.append((series, ms, held))
            series.add(ms, held)
            process.host.add(ms, 2000 + int(chance() * 500))
            process.allocators[0].live.add(ms, int(chance() * (held - 900)))
            total += held
        gpu.job.add(ms, total)
        gpu.used.add(ms, total)
        record.host.add(ms, 8000 + int(chance() * 2000))
        if ms % 10_000 == 0:
            keep_within_budget(record.series())
    return record, spikes


def eight_hours(folder: Path) -> None:
    record, spikes = long_record()
    path = folder / "record.json"
    record_file.save(record_file.document(record), path)
    points = {id(s): dict(zip(s.ms, s.mib, strict=True)) for p in record.processes for s in p.gpu.values()}
    kept = sum(mib in (points[id(s)].get(ms), points[id(s)].get(ms - INTERVAL_MS)) for s, ms, mib in spikes)
    print(f"{HOURS} hours: {path.stat().st_size / 1e6:.1f} MB, {kept:,} of {len(spikes):,} GPU spikes kept")
    for kind in ("png", "svg", "html"):
        command = ["profile", "--load", str(path), "--plot", str(folder / f"plot.{kind}")]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "gpu_share", *command], check=True, capture_output=True)
        print(f"  drawn as {kind} in {time.perf_counter() - started:.1f} s")


def analysis_time(operations: int) -> float:
    import torch

    tracing = Tracing(torch)
    weights, kept = torch.ones(64), []
    for _ in range(operations // 4):
        hidden = weights * 2
        kept.append(hidden + weights)
        (hidden - kept[-1]).sum()
    trace = tracing.finish()
    started = time.process_time()
    [result] = analyse(trace)
    seconds = time.process_time() - started
    print(f"{result.operations:>9,} operations: {seconds:.2f} s, {seconds / operations * 1e6:.2f} us each")
    return seconds / operations


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        eight_hours(Path(temporary))
    each = [analysis_time(operations) for operations in (10_000, 100_000, 1_000_000)]
    print(f"An operation costs {each[-1] / each[0]:.2f}x as much in a million as in ten thousand")
