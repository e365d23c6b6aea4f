"""The guard beside the bare driver and a peer, on the first GPU. Needs nvcc, PyTorch, JAX and CuPy.

    python benchmarks/guard.py [PART...] [--peer 'LD_PRELOAD=/path/peer.so ITS_LIMIT={mib}m ITS_FILE={file}']

In the peer's environment {mib} becomes the cap and {file} a path of that process's own.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pynvml

from gpu_share._sizes import MIB, parse_limit
from gpu_share_adapters import guard

HERE = Path(__file__).parent
WORKLOADS = [sys.executable, str(HERE / "guard_workloads.py")]
ROUTES = ("plain", "pitched", "async", "pool", "handle", "array", "mipmap", "graph")
ALLOCATORS = {
    "PyTorch": {},
    "PyTorch, expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "PyTorch, async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}
# "guard" is the library alone, as a program without an adapter has it; "gpu-share" is `gpu-share run`.
BARE, PEER, GUARD, PRODUCT = "bare", "peer", "guard", "gpu-share"


@dataclass(frozen=True)
class Case:
    name: str
    mode: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    cap: int = 2048  # MiB
    seconds: int = 60


class Sampler(threading.Thread):
    """The peak of what NVML shows for each session: a case's process and all its descendants."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peaks: Counter[int] = Counter()
        self.done = threading.Event()

    def run(self) -> None:
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        while not self.done.wait(0.002):
            now: Counter[int] = Counter()
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                with contextlib.suppress(ProcessLookupError):
                    now[os.getsid(process.pid)] += process.usedGpuMemory or 0
            self.peaks |= now


@dataclass(frozen=True)
class Bench:
    folder: Path
    peer: str | None
    workers: int

    def modes(self, *wanted: str) -> list[str]:
        return [mode for mode in wanted if mode != PEER or self.peer]

    def program(self) -> str:
        built = self.folder / "guard_program"
        if not built.exists():
            subprocess.run(
                ["nvcc", "-x", "cu", "-O2", "-o", built, HERE / "guard_program.c", "-ldl"], check=True
            )
        return str(built)

    def prepared(self, case: Case) -> tuple[list[str], dict[str, str]]:
        environ = {**os.environ, **case.variables}
        if case.mode == PRODUCT:
            run = [sys.executable, "-m", "gpu_share", "run", "--memory", f"{case.cap}MiB", "--"]
            return [*run, *case.command], environ
        if case.mode == GUARD:
            guard.start_job(parse_limit(f"{case.cap}MiB"), environ)
            command = case.command
            if command[0] == sys.executable:  # -S keeps out the start-up hook, and with it the adapters
                command, environ["PYTHONPATH"] = (
                    [command[0], "-S", *command[1:]],
                    os.pathsep.join(sys.path[1:]),
                )
            return command, guard.environment(guard.Config(), environ)
        for word in shlex.split(self.peer or "") if case.mode == PEER else ():
            name, _, value = word.format(mib=case.cap, file=self.folder / uuid.uuid4().hex).partition("=")
            environ[name] = value
        return case.command, environ

    def run(self, case: Case) -> tuple[int, dict[str, Any]]:
        """The case's session, and what it printed last."""
        command, environ = self.prepared(case)
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environ, start_new_session=True, **pipes) as process:
            try:
                output, errors = process.communicate(timeout=case.seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return process.pid, {"end": f"not done in {case.seconds} s"}
        if process.returncode:
            print(f"{case.name}, {case.mode}: {errors[-600:]}", file=sys.stderr)
            return process.pid, {"end": f"exit status {process.returncode}"}
        return process.pid, json.loads(output.splitlines()[-1])

    def show_peaks(self, cases: list[Case]) -> None:
        sampler = Sampler()
        sampler.start()
        # A peer may find its process in NVML by watching for a new one, so nothing else starts beside it.
        batches = [case for case in cases if case.mode != PEER], [case for case in cases if case.mode == PEER]
        with ThreadPoolExecutor(self.workers) as pool:
            results = [result for batch in batches for result in pool.map(self.run, batch)]
        sampler.done.set()
        sampler.join()
        for case, (session, result) in zip(batches[0] + batches[1], results, strict=True):
            peak = sampler.peaks[session] // MIB
            print(f"{case.name:34} {case.mode:10} {peak:6,} of {case.cap:,} MiB  {result['end']}")

    def show_times(self, label: str, arguments: list[str], rounds: int) -> None:
        """Modes take turns, so that a drift of the machine falls on all of them."""
        times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        modes = self.modes(BARE, GUARD, PRODUCT, PEER)
        for _ in range(rounds):
            for mode in list(modes):
                _, result = self.run(Case(label, mode, [self.program(), *arguments], seconds=15))
                if "end" in result:
                    print(f"{label}, {mode}: {result.pop('end')}")
                    modes.remove(mode)
                for call, taken in result.items():
                    times[call][mode].append(taken)
        for call, by_mode in times.items():
            medians = {mode: statistics.median(values) for mode, values in by_mode.items()}
            cells = (f"{mode} {each:,.2f} us ({each / medians[BARE]:.2f}x)" for mode, each in medians.items())
            print(f"{call + label:34} {'   '.join(cells)}")


def routes(bench: Bench) -> None:
    modes = bench.modes(BARE, PEER, PRODUCT)
    bench.show_peaks([Case(route, mode, [bench.program(), route]) for route in ROUTES for mode in modes])


def frameworks(bench: Bench) -> None:
    programs = {
        name: (["torch_libraries", "torch_fill"], variables) for name, variables in ALLOCATORS.items()
    }
    programs["JAX"] = ["jax_libraries", "jax_fill"], {}
    programs["CuPy"] = ["cupy_libraries", "cupy_fill"], {}
    steps = [f"{name}_{step}" for step in ("libraries", "fill") for name in ("torch", "jax", "cupy")]
    programs["All three"] = steps, {}
    for name, variables in ALLOCATORS.items():
        programs[f"{name}, filled first"] = ["torch_fill", "torch_make_way", "torch_libraries"], variables
    modes = bench.modes(PEER, GUARD, PRODUCT)
    cases = [
        Case(name, mode, WORKLOADS + steps, env) for name, (steps, env) in programs.items() for mode in modes
    ]
    bench.show_peaks(cases)


def job(bench: Bench) -> None:
    """A peer's children share its {file}, which is how such libraries sum over processes."""
    names, modes = ("children_load_then_fill", "children_fill_then_load"), bench.modes(PEER, PRODUCT)
    bench.show_peaks([Case(name, mode, [*WORKLOADS, name], cap=6144) for name in names for mode in modes])


def features(bench: Bench) -> None:
    names = ("compiled", "training", "cuda_graphs", "profiler", "nccl", "shared_tensor", "card_size")
    cases = [Case(name, PRODUCT, [*WORKLOADS, name]) for name in names]
    cases.append(
        Case("cuda_graphs, async", PRODUCT, [*WORKLOADS, "cuda_graphs"], ALLOCATORS["PyTorch, async"])
    )
    bench.show_peaks(cases)


def latency(bench: Bench) -> None:
    bench.show_times("", ["start"], rounds=21)
    bench.show_times("", ["latency", "0"], rounds=5)
    bench.show_times(", 100,000 live", ["latency", "100000"], rounds=3)


def bystanders(bench: Bench) -> None:
    """What a job adds to the start of a program that never uses CUDA."""
    environs = {mode: bench.prepared(Case("", mode, ["true"]))[1] for mode in (BARE, GUARD)}
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(1000):
        for mode, environ in environs.items():
            began = time.perf_counter()
            os.waitpid(os.posix_spawn("/bin/true", ["true"], environ), 0)
            times[mode].append((time.perf_counter() - began) * 1000)
    bare, guarded = (statistics.median(times[mode]) for mode in environs)
    print(f"/bin/true: {bare:.2f} ms, in a job {guarded:.2f} ms: {guarded - bare:.2f} ms more")


PARTS = {part.__name__: part for part in (routes, frameworks, job, features, latency, bystanders)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--peer", help="the environment that puts a peer in front of the driver")
    parser.add_argument("--workers", type=int, default=12, help="untimed cases at once, each of up to 5 GiB")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    pynvml.nvmlInit()
    print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)), pynvml.nvmlSystemGetDriverVersion())
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or PARTS:
            print(f"\n{name}")
            PARTS[name](Bench(Path(folder), options.peer, options.workers))


if __name__ == "__main__":
    main()
