"""The guard beside the bare driver and a peer, on the first GPU. Needs nvcc, PyTorch, JAX and CuPy.

python benchmarks/guard.py [PART...] [--peer ENVIRONMENT]
"""

import contextlib
import json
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

#: Microseconds by mode and call.
Round = dict[str, dict[str, float]]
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


def require_cap(case: Case, shown: int) -> None:
    """A library that has failed to get in front of the driver would be timed as costing nothing."""
    if (shown == case.cap) != (case.mode != BARE):
        sys.exit(
            f"{case.mode}: CUDA shows a card of {shown} MiB with a cap of {case.cap}, so timing it is pointless"
        )


def take_turns(bench: Bench, command: list[str], turns: int, cap: int = 2048) -> list[Round]:
    """One process for each mode, all alive at once. A second bare one shows the noise."""
    cases = [Case(mode, mode, command, cap=cap) for mode in bench.modes(BARE, PRODUCT, RESTING, PEER)]
    cases.append(Case("bare again", BARE, command, cap=cap))
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes: dict[str, Any] = {}

    def turn(name: str) -> Any:
        print(file=processes[name].stdin, flush=True)
        return json.loads(processes[name].stdout.readline())

    with contextlib.ExitStack() as stack:
        for case in cases:
            argv, environ = bench.prepared(case)
            processes[case.name] = stack.enter_context(subprocess.Popen(argv, env=environ, **pipes))
        for case in cases:
            require_cap(case, int(processes[case.name].stdout.readline()))
        orders = (random.sample(list(processes), len(processes)) for _ in range(turns))
        rounds = [{name: turn(name) for name in order} for order in orders]
        for process in processes.values():
            process.stdin.close()
        for process in processes.values():
            process.stdout.read()
    return rounds


def show_times(rounds: list[Round]) -> None:
    """A machine's speed drifts by more than what is measured, so only times of one round are compared."""
    for call in rounds[0][BARE]:
        cells = [f"bare {statistics.median(each[BARE][call] for each in rounds):,.2f} us"]
        for name in sorted(set(rounds[0]) - {BARE}):
            ratio = statistics.median(each[name][call] / each[BARE][call] for each in rounds)
            cells.append(f"{name} {ratio:.3f}x")
        print(f"{call:16} {'   '.join(cells)}")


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


def start(bench: Bench, options: Namespace) -> None:
    """From the first call to the first allocation."""

    def once(mode: str) -> dict[str, float]:
        result = bench.run(case := Case("start", mode, [program(bench), "start"]))
        if result.status:
            sys.exit(f"{mode}: {result.end}: {result.errors}")
        require_cap(case, result.answer.pop("card"))
        return result.answer

    show_times(
        [{mode: once(mode) for mode in bench.modes(BARE, PRODUCT, PEER)} for _ in range(options.rounds)]
    )


def latency(bench: Bench, _: Namespace) -> None:
    """Each process has its own luck with addresses, so there are five sets of them."""
    show_times([each for _set in range(5) for each in take_turns(bench, [program(bench), "turns", "0"], 40)])


def crowded(bench: Bench, _: Namespace) -> None:
    """The same with 100,000 live blocks."""
    show_times(take_turns(bench, [program(bench), "turns", "100000"], 40))


def throughput(bench: Bench, options: Namespace) -> None:
    """ResNet-50 training at batch 32."""
    command = [sys.executable, str(HERE / "torch_workloads.py"), "throughput"]
    show_times(take_turns(bench, command, options.rounds, cap=8192))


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
    for part in (routes, frameworks, job, features, start, latency, crowded, throughput, bystanders)
}

if __name__ == "__main__":
    parser = parser_for(__doc__, PARTS)
    parser.add_argument("--rounds", type=int, default=21, help="rounds of `start` and `throughput`")
    run_parts(parser, PARTS)
