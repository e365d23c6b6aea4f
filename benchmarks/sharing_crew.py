"""The workers of benchmarks/sharing.py, and what they take of the card and the processor."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

import psutil

from gpu_share import _devices

RUN = [sys.executable, "-m", "gpu_share", "run"]
_TELLS = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
_LONGEST_ANSWER = 90


class Worker:
    """It is never signalled, since it may be parked: it ends with its input."""

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str], label: str = "") -> None:
        self.label, self.pid, self._began = label, 0, time.perf_counter()
        self.process = subprocess.Popen(
            argv,
            env=environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def started(self) -> float:
        """Wait for its first answer. Returns the seconds from its start."""
        self.pid = int(self._read()[-1])
        return time.perf_counter() - self._began

    def ask(self, request: object) -> tuple[list[float], float]:
        """The answer, and the seconds that it took."""
        began = time.perf_counter()
        print(request, file=self.process.stdin, flush=True)
        return self._read(), time.perf_counter() - began

    def dismiss(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):
            self.process.stdin.close()

    def _read(self) -> list[float]:
        assert self.process.stdout
        is_ready = select.select([self.process.stdout], [], [], _LONGEST_ANSWER)[0]
        if not (is_ready and (line := self.process.stdout.readline())):
            raise RuntimeError(f"worker {self.label} gave no answer")
        return list(map(float, line.split()))


def end(workers: Iterable[Worker]) -> list[int]:
    """Their exit statuses."""
    workers = list(workers)
    for worker in workers:
        worker.dismiss()
    return [worker.process.wait(_LONGEST_ANSWER) for worker in workers]


@contextlib.contextmanager
def reservation(size: str, environ: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The environment of a job that holds `size`."""
    argv = [*RUN, "--memory", size, "--", sys.executable, "-S", "-c", _TELLS]
    with subprocess.Popen(argv, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout
        yield json.loads(job.stdout.readline())


def on_card() -> dict[int, int]:
    return _devices.process_memory(_devices.visible()[0]) or {}


class Peak:
    """The most that NVML has shown for a crew's processes together."""

    def __init__(self, crew: Sequence[Worker]) -> None:
        self.size, self._crew, self.wanted = 0, crew, threading.Event()
        self.wanted.set()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        parents: dict[int, int] = {}
        while self.wanted.wait():
            uses, launchers = on_card(), {worker.process.pid for worker in self._crew}
            for pid in uses.keys() - parents.keys():
                with contextlib.suppress(psutil.Error):
                    parents[pid] = psutil.Process(pid).ppid()
            self.size = max(self.size, sum(use for pid, use in uses.items() if parents.get(pid) in launchers))
            time.sleep(0.05)


def processor_shares(groups: Mapping[str, Sequence[int]], seconds: float) -> dict[str, float]:
    """The mean share of a core that a process of each group takes."""

    def used(pids: Sequence[int]) -> float:
        return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids) / len(pids)  # a process's own clock

    before = {name: used(pids) for name, pids in groups.items()}
    time.sleep(seconds)
    return {name: (used(pids) - before[name]) / seconds for name, pids in groups.items()}


def steward_of(worker: Worker) -> int:
    page = psutil.Process(worker.pid).environ()["_GPU_SHARE_JOB"].split(":")[0]
    named = (
        each for each in psutil.process_iter(["name", "cmdline"]) if each.info["name"] == "gpu-share-room"
    )
    return next(each.pid for each in named if page in each.info["cmdline"] and each.pid != os.getpid())
