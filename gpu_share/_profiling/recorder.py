"""Fills a record: a sample of the driver and of each process at a time, and what the agents report."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from gpu_share import _devices, _process
from gpu_share._devices.sampling import Sample
from gpu_share._masking import mask
from gpu_share._os import proc
from gpu_share._os.tree import Tree
from gpu_share._page.members import Member
from gpu_share._profiling.record import Gpu, ProfiledAllocator, ProfiledProcess, ProfileRecord
from gpu_share._profiling.record_file import typed
from gpu_share._profiling.series import Series, to_mib
from gpu_share._profiling.tensors.findings import Analysis

# A process gets its name when it calls exec, which is soon after it starts, or after a launcher's work.
_YOUNG_MS = 1000
_RENAME_EVERY = 25
_SMALLEST_CONTEXT_MIB = 32
# The card and its processes are asked in turn, so one sample in which they disagree means nothing.
_STREAK = 3


class _Name(NamedTuple):
    program: str  # "" for `python -c`
    python: bool

    @classmethod
    def of(cls, command: list[str]) -> "_Name | None":
        """None for a process that has ended or is hidden from us."""
        program = mask(_process.program_name(command))  # a server may put its whole command line there
        return cls(program, not _process.program_name(command[:1])) if command else None


@dataclass
class _Watched:
    process: ProfiledProcess
    handle: psutil.Process | None
    parent: ProfiledProcess | None
    settled: bool = False  # it has told us its name itself
    #: By card UUID: the guard's highest count for it, and when that was first seen.
    counted: dict[str, tuple[Member, int]] = field(default_factory=dict)


class ProfileRecorder:
    """Create it before the command starts: processes that exist already are taken to be strangers."""

    def __init__(self, record: ProfileRecord, cards: list[_devices.Card]) -> None:
        self._record = record
        self._cards = list(zip(cards, record.gpus, strict=True))
        self._tree = Tree(lambda process: process.parent == os.getpid(), from_now=True)
        self._start = time.monotonic()
        self._samples = 0
        self._running: dict[int, _Watched] = {}
        self._latest: dict[int, _Watched] = {}  # also those that have ended, whose last words may yet come
        self._counted: list[_Watched] = []
        self._unexplained: dict[str, tuple[int, int]] = {}

    def note(self, sample: Sample) -> None:
        now = self._record.duration_ms = self._ms(sample.time)
        self._samples += 1
        holdings = [sample.processes.get(card) for card, _ in self._cards]
        self._tree.refresh()
        parents = {pid: member.parent for pid, member in self._tree.members.items()}
        if self._record.whole_card:
            parents = {pid: 0 for held in holdings for pid in held or ()} | parents
        self._running = {pid: self._running.get(pid) or self.admit(pid, up) for pid, up in parents.items()}
        self._record.host.add(now, sum(self._sample_host(each, now) for each in self._running.values()))
        for (card, gpu), held in zip(self._cards, holdings, strict=True):
            if memory := sample.memory(card):
                gpu.used.add(now, to_mib(memory.used))
            self._sample_gpu(gpu, held, now)

    def note_counts(self, slots: Iterable[Member]) -> None:
        """The guard counts every allocation, and so also knows a peak that came and went between two samples."""
        for slot in slots:
            uuid = next((gpu.uuid for gpu in self._record.gpus if slot.is_on(gpu.uuid)), None)
            if not (uuid and slot.peak and (watched := self._latest.get(slot.pid))):
                continue
            if not watched.counted:
                self._counted.append(watched)
            if uuid not in watched.counted or slot.peak > watched.counted[uuid][0].peak:
                watched.counted[uuid] = slot, watched.process.end_ms

    def add_missed_peaks(self) -> None:
        """Call this at the end, when no sample can show them any more."""
        for gpu in (gpu for gpu in self._record.gpus if gpu.per_process):
            for watched in (each for each in self._counted if gpu.uuid in each.counted):
                slot, when = watched.counted[gpu.uuid]
                series = watched.process.gpu.setdefault(gpu.uuid, Series())
                # Without a cap the guard does not measure the context. That is the least that a sample has shown.
                context = 0 if slot.cap else min(filter(None, series.mib), default=gpu.overhead_mib)
                if to_mib(slot.peak) > (series.peak or 0):
                    series.add_spike(when, peak := to_mib(slot.peak) + context)
                    if peak > (gpu.job.peak or 0):
                        gpu.job.add_spike(when, peak)

    def admit(self, pid: int, parent: int = 0, command: list[str] | None = None) -> _Watched:
        """Begin a process's entry. `command` is for one that may end before it can be asked."""
        now = self._record.duration_ms
        handle = None
        with contextlib.suppress(psutil.Error, OSError):
            handle = psutil.Process(pid)
        above = self._latest.get(parent)
        process = ProfiledProcess(pid, f"pid {pid}", now, now, named=False)
        watched = self._running[pid] = self._latest[pid] = _Watched(
            process, handle, above.process if above else None
        )
        _christen(watched, _Name.of(command or proc.command(pid)))
        self._record.processes.append(process)
        return watched

    def hear(self, message: dict[str, Any]) -> None:
        """Take in a line from an agent."""
        watched = self._latest.get(message["pid"]) or self.admit(message["pid"])
        _christen(watched, _Name(message["program"], python=True))
        watched.settled = True
        process, now = watched.process, self._ms(message["time"])
        process.end_ms = max(process.end_ms, now)
        if "tensors" in message:
            process.tensors = typed(list[Analysis], message["tensors"], "tensors")
            return
        key = message["framework"], message["device"]
        allocator = next((a for a in process.allocators if (a.framework, a.device) == key), None)
        if allocator is None:
            allocator = ProfiledAllocator(*key)
            process.allocators.append(allocator)
        allocator.live.add(now, to_mib(message["live"]))
        allocator.peak.add(now, max([to_mib(message["peak"]), *allocator.peak.mib[-1:]]))
        if message["reserved"]:
            allocator.reserved_mib = max(to_mib(message["reserved"]), allocator.reserved_mib or 0)

    def _ms(self, moment: float) -> int:
        return max(0, round((moment - self._start) * 1000))

    def _sample_host(self, watched: _Watched, now: int) -> int:
        process = watched.process
        process.end_ms = now
        if not watched.settled and (now - process.start_ms < _YOUNG_MS or self._samples % _RENAME_EVERY == 0):
            _christen(watched, _Name.of(proc.command(process.pid)))
        try:
            resident = to_mib(watched.handle.memory_info().rss) if watched.handle else 0
        except (psutil.Error, OSError):
            resident = 0
        # Between vfork and exec a child shows its parent's memory, which is not held twice.
        if not process.host.mib and watched.parent and watched.parent.host.mib[-1:] == [resident]:
            return 0
        if resident:  # an ended process that nobody has reaped yet has none
            process.host.add(now, resident)
        return resident

    def _sample_gpu(self, gpu: Gpu, held: dict[int, int] | None, now: int) -> None:
        if held is not None:
            total = 0
            for pid, watched in self._running.items():
                size = to_mib(held.get(pid, 0))
                if size or gpu.uuid in watched.process.gpu:
                    watched.process.gpu.setdefault(gpu.uuid, Series()).add(now, size)
                total += size
            if total or gpu.job.mib:
                gpu.job.add(now, total)
        gpu.per_process = bool(gpu.job.mib) or not self._hides_processes(gpu, held)

    def _hides_processes(self, gpu: Gpu, held: dict[int, int] | None) -> bool:
        """Whether the job may be on this card although the driver has not listed it.

        In a container the driver may list the host's IDs, or nobody. So when the card's use rises and no
        process that we can see accounts for that, the job's share is unknown rather than zero.
        """
        if held is None or not gpu.per_process:
            return True
        explained = sum(to_mib(size) for pid, size in held.items() if psutil.pid_exists(pid))
        unexplained = gpu.used.mib[-1] - explained if gpu.used.mib else 0
        least, streak = self._unexplained.get(gpu.uuid, (unexplained, 0))
        streak = streak + 1 if unexplained - least >= _SMALLEST_CONTEXT_MIB else 0
        self._unexplained[gpu.uuid] = min(least, unexplained), streak
        return streak >= _STREAK


def _christen(watched: _Watched, name: _Name | None) -> None:
    if name is None:
        return
    process, parent = watched.process, watched.parent
    process.python = name.python
    if name.program:
        process.program, process.named = name.program, True
    elif parent is not None and parent.python:  # a spawned worker runs under its parent's settings
        process.program, process.named = parent.program, parent.named
    else:
        process.program, process.named = "python", False
