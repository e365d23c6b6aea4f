"""From a record to each program's peaks and the cap that it needs. Pure; all sizes are MiB."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from gpu_share._profiling.record import Allocator, Process, Record

# What an allocator needs beyond its live bytes, for rounding and fragmentation. kraken needs about 1.15.
_SLACK = 1.2
_SMALL_BLOCKS = 32
_SAMPLING_SLACK = 1.05
_STEP = 16

ALLOCATOR, DRIVER = "allocator", "driver"


@dataclass(frozen=True)
class Program:
    """Each figure is that of the program's largest process, as a cap is per process. None is not known."""

    name: str
    processes: int
    gpu_peak_mib: int | None
    needed_mib: int | None  # the most that was live in its allocators
    host_peak_mib: int | None
    recommended_cap_mib: int | None
    basis: str | None  # ALLOCATOR: from what it needed. DRIVER: from what it took, for want of that


@dataclass(frozen=True)
class Job:
    """All recorded processes together, on the fullest card."""

    gpu_peak_mib: int | None
    host_peak_mib: int | None
    recommended_cap_mib: int | None


def programs(record: Record) -> list[Program]:
    """The largest first."""
    found = [_program(record, name, processes) for name, processes in record.programs().items()]
    return sorted(found, key=lambda p: (-(p.gpu_peak_mib or p.needed_mib or 0), -(p.host_peak_mib or 0)))


def job(record: Record, advice: list[Program]) -> Job:
    """Each allocator may fill its own cap with cache, so the job needs the sum of those that overlap."""
    caps = {program.name: program.recommended_cap_mib or 0 for program in advice}
    changes: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for process in record.processes:
        cap = caps[process.program]
        for uuid in process.gpu or ["unknown"] * bool(process.allocators):
            changes[uuid] += [(2 * process.start_ms, cap), (2 * process.end_ms + 1, -cap)]
    totals = (max(accumulate(change for _, change in sorted(card))) for card in changes.values())
    return Job(_most(gpu.job.peak for gpu in record.gpus), record.host.peak, _most(totals))


def needs_one_region(processes: list[Process]) -> bool:
    """Whether the recommended cap holds only if it is claimed at the start.

    TensorFlow and JAX otherwise grow by doubling regions that never merge, which can waste half of a cap.
    """
    frameworks = {allocator.framework for process in processes for allocator in process.allocators}
    return bool(frameworks) and "torch" not in frameworks


def _program(record: Record, name: str, processes: list[Process]) -> Program:
    cap, process = max(((_cap(record, p) or 0, p) for p in processes), key=lambda pair: pair[0])
    return Program(
        name=name,
        processes=sum(bool(p.host.mib or p.gpu) for p in processes) or 1,
        gpu_peak_mib=_most(p.gpu_peak for p in processes),
        needed_mib=_most(_fullest(p, [a.peak.peak or 0 for a in p.allocators]) for p in processes),
        host_peak_mib=_most(p.host.peak for p in processes),
        recommended_cap_mib=cap or None,
        basis=None if not cap else ALLOCATOR if process.allocators else DRIVER,
    )


def _cap(record: Record, process: Process) -> int | None:
    cards = [gpu for gpu in record.gpus if gpu.uuid in process.gpu] or record.gpus
    held_back = max((gpu.overhead_mib for gpu in cards), default=0)
    peak = process.gpu_peak
    if process.allocators:
        need = _fullest(process, [_need(allocator) for allocator in process.allocators])
        cap = need + max(held_back, _outside(process) * _SAMPLING_SLACK)
    elif peak is None:
        return None
    else:
        # A Python framework is given the cap less the estimated overhead, which may be twice the real one.
        allowance = held_back / 2 if process.python else 0
        cap = max(peak * _SAMPLING_SLACK + allowance, held_back + _SMALL_BLOCKS)
    rounded = (math.floor(cap / _STEP) + 1) * _STEP
    return min(rounded, _most(gpu.total_mib for gpu in cards) or rounded)


def _need(allocator: Allocator) -> float:
    need = (allocator.peak.peak or 0) * _SLACK + _SMALL_BLOCKS
    return max(min(need, allocator.reserved_mib or need), _SMALL_BLOCKS)


def _outside(process: Process) -> float:
    """What the process held beside its allocators: the context, libraries, and pools that do not report."""
    if any(allocator.reserved_mib is None for allocator in process.allocators):
        return 0
    return (process.gpu_peak or 0) - _fullest(process, [a.reserved_mib or 0 for a in process.allocators])


def _fullest(process: Process, sizes: Iterable[float]) -> int:
    """`sizes`, one for each allocator, summed on the device where that gives most."""
    by_device: dict[int, float] = defaultdict(float)
    for allocator, size in zip(process.allocators, sizes, strict=True):
        by_device[allocator.device] += size
    return math.ceil(max(by_device.values(), default=0))


def _most(values: Iterable[int | None]) -> int | None:
    return max((value or 0 for value in values), default=0) or None
