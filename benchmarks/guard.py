"""The guard beside the bare driver and a peer, on the first GPU. Needs nvcc, PyTorch, JAX and CuPy.

python benchmarks/guard.py [PART...] [--peer ENVIRONMENT]
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from guard_bench import BARE, GUARD, PEER, PRODUCT, RESTING, Bench, Case, parser_for, run_parts, show_peaks

HERE = Path(__file__).parent
WORKLOADS = [sys.executable, str(HERE / "guard_workloads.py")]
ROUTES = ("plain", "pitched", "async", "pool", "handle", "array", "mipmap", "graph")
ALLOCATORS = {
    "PyTorch": {},
    "PyTorch, expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "PyTorch, async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}


def program(bench: Bench) -> str:
    built = bench.folder / "guard_program"
    if not built.exists():
        subprocess.run(["nvcc", "-x", "cu", "-O2", "-o", built, HERE / "guard_program.c", "-ldl"], check=True)
    return str(built)


def peaks(bench: Bench, cases: list[Case]) -> None:
    show_peaks(cases, bench.side_by_side(bench.run, cases))


def require_cap(case: Case, shown: int | None) -> None:
    """A library that has failed to get in front of the driver would be timed as costing nothing."""
    if (shown == case.cap) != (case.mode != BARE):
        sys.exit(
            f"{case.mode}: CUDA shows a card of {shown} MiB with a cap of {case.cap}, so timing it is pointless"
        )


def show_times(bench: Bench, live: int, rounds: int) -> None:
    """Modes take turns, so that a drift of the machine falls on all of them."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    modes = bench.modes(BARE, PRODUCT, RESTING, PEER)
    for _ in range(rounds):
        for mode in list(modes):
            case = Case("latency", mode, [program(bench), "latency", str(live)], seconds=15)
            result = bench.run(case)
            if result.status:
                print(f"{mode}: {result.end}: {result.errors[-300:]}")
                modes.remove(mode)
                continue
            require_cap(case, result.answer.pop("card"))
            for call, taken in result.answer.items():
                times[call][mode].append(taken)
    for call, by_mode in times.items():
        medians = {mode: statistics.median(values) for mode, values in by_mode.items()}
        cells = (f"{mode} {each:,.2f} us ({each / medians[BARE]:.3f}x)" for mode, each in medians.items())
        print(f"{call:18} {'   '.join(cells)}")


def routes(bench: Bench, _: Namespace) -> None:
    modes = bench.modes(BARE, PEER, PRODUCT)
    peaks(bench, [Case(route, mode, [program(bench), route]) for route in ROUTES for mode in modes])


def frameworks(bench: Bench, _: Namespace) -> None:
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
    peaks(bench, cases)


def job(bench: Bench, _: Namespace) -> None:
    """A peer's children share its {file}, which is how such libraries sum over processes."""
    names, modes = ("children_load_then_fill", "children_fill_then_load"), bench.modes(PEER, PRODUCT)
    peaks(bench, [Case(name, mode, [*WORKLOADS, name], cap=6144) for name in names for mode in modes])


def features(bench: Bench, _: Namespace) -> None:
    names = ("compiled", "training", "cuda_graphs", "profiler", "nccl", "shared_tensor", "card_size")
    cases = [Case(name, PRODUCT, [*WORKLOADS, name]) for name in names]
    cases.append(
        Case("cuda_graphs, async", PRODUCT, [*WORKLOADS, "cuda_graphs"], ALLOCATORS["PyTorch, async"])
    )
    peaks(bench, cases)


def latency(bench: Bench, options: Namespace) -> None:
    show_times(bench, 0, options.rounds)


def crowded(bench: Bench, _: Namespace) -> None:
    """The same with 100,000 live blocks."""
    show_times(bench, 100_000, rounds=3)


def throughput(bench: Bench, options: Namespace) -> None:
    """ResNet-50 training at batch 32. The processes take turns, and a second bare one shows the noise."""
    command = [sys.executable, str(HERE / "torch_workloads.py"), "throughput"]
    cases = [Case(mode, mode, command, cap=8192) for mode in bench.modes(BARE, PRODUCT, RESTING, PEER)]
    cases.append(Case("bare again", BARE, command, cap=8192))
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def turn(process: Any) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with contextlib.ExitStack() as stack:
        processes: dict[str, Any] = {}
        for case in cases:
            argv, environ = bench.prepared(case)
            processes[case.name] = stack.enter_context(subprocess.Popen(argv, env=environ, **pipes))
        for case in cases:
            require_cap(case, int(processes[case.name].stdout.readline()))
        orders = (random.sample(list(processes), len(processes)) for _ in range(options.rounds))
        rounds = [{name: turn(processes[name]) for name in order} for order in orders]
        for process in processes.values():
            process.communicate()
    for name in list(processes)[1:]:
        print(
            f"{name}: {statistics.median(each[BARE] / each[name] for each in rounds):.3f} of the bare driver's"
        )


def bystanders(bench: Bench, _: Namespace) -> None:
    """What a job adds to the start of a program that never uses CUDA."""
    environs = {mode: bench.prepared(Case("", mode, ["true"]))[1] for mode in (BARE, GUARD)}
    times: dict[str, list[float]] = defaultdict(list)
    for _turn in range(1000):
        for mode, environ in environs.items():
            began = time.perf_counter()
            os.waitpid(os.posix_spawn("/bin/true", ["true"], environ), 0)
            times[mode].append((time.perf_counter() - began) * 1000)
    bare, guarded = (statistics.median(times[mode]) for mode in environs)
    print(f"/bin/true: {bare:.2f} ms, in a job {guarded:.2f} ms: {guarded - bare:.2f} ms more")


PARTS = {
    part.__name__: part
    for part in (routes, frameworks, job, features, latency, crowded, throughput, bystanders)
}

if __name__ == "__main__":
    parser = parser_for(__doc__, PARTS)
    parser.add_argument("--rounds", type=int, default=21, help="turns that each timed mode takes")
    run_parts(parser, PARTS)
