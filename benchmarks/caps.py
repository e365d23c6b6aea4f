"""What a cap gives and what it costs, on the first GPU. Needs PyTorch and torchvision.

python benchmarks/caps.py [peaks] [tenants] [throughput] [start]
"""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from watching import ALLOCATORS, environment, watch

from gpu_share import _devices
from gpu_share._sizes import MIB

WORKLOAD = [sys.executable, str(Path(__file__).with_name("torch_workloads.py"))]
TENANTS = 14


def modes(cap: int) -> dict[str, dict[str, str]]:
    ours = {"GPU_SHARE_MEMORY_LIMIT": f"{cap}MiB"}
    return {
        "gpu-share": ours,
        "adapter alone": {**ours, "GPU_SHARE_GUARD": "off"},
        "PyTorch's own": {"OWN_CAP_MIB": str(cap)},
    }


def peaks() -> None:
    """ResNet-50 forward and backward, then filled until refused."""
    for cap in (2048, 8192):
        cases = [(name, mode) for name in ALLOCATORS for mode in modes(cap)]
        variables = [{**ALLOCATORS[name], **modes(cap)[mode]} for name, mode in cases]
        with ThreadPoolExecutor(7) as pool:
            runs = pool.map(watch, [[*WORKLOAD, "train_and_fill"]] * len(cases), variables)
        for (name, mode), run in zip(cases, runs, strict=True):
            print(f"cap {cap}  {name:<11}{mode:<14} peak {run.peak:>5}  allocator {run.answer:>5} MiB")


def tenants() -> None:
    """Tenants arrive in turn, each promised an equal part of the card, and fill up."""
    cap = (_devices.visible()[0].total or 0) // TENANTS // MIB
    for mode in ("gpu-share", "PyTorch's own"):
        with contextlib.ExitStack() as stack:
            waiting = [stack.enter_context(_start("tenant", modes(cap)[mode])) for _ in range(TENANTS)]
            for process in waiting:
                process.stdout.readline()
            got = [int(_ask(process)) for process in waiting]
            for process in waiting:
                process.stdin.close()
                process.stdout.read()
        print(f"{TENANTS} tenants of {cap} MiB, {mode}: {got}; least/most {min(got) / max(got):.3f}")


def throughput() -> None:
    """ResNet-50 training at batch 32. The processes take turns, and a second uncapped one shows the noise.

    Without the guard a thread watches closely for the first ten seconds, so those are timed apart.
    """
    cases = {"uncapped": {}, "uncapped again": {}, **modes(8192)}
    del cases["PyTorch's own"]
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_start("throughput", cases[name])) for name in cases}
        for process in processes.values():
            process.stdout.readline()

        def rounds(count: int) -> list[dict[str, float]]:
            orders = (random.sample(list(cases), len(cases)) for _ in range(count))
            return [
                {name: json.loads(_ask(processes[name]))["training step"] for name in order}
                for order in orders
            ]

        early = rounds(5)
        time.sleep(6)
        settled = rounds(60)
        for process in processes.values():
            process.communicate()
    for name in list(cases)[1:]:
        first, later = (statistics.median(r["uncapped"] / r[name] for r in part) for part in (early, settled))
        print(f"throughput, {name}: {later:.3f} of uncapped; {first:.3f} in the first seconds")


def start() -> None:
    """Python's start, and PyTorch's import plus first tensor."""
    armed = {"GPU_SHARE_MEMORY_LIMIT": "2GiB"}
    hook = (Path(__file__).parent.parent / "gpu_share_startup.pth").read_text()
    timed = f"import time; t = time.perf_counter(); exec({hook!r}); print(time.perf_counter() - t)"
    idle = statistics.median(float(watch([sys.executable, "-c", timed], {}).output) for _ in range(20))
    print(f"Python's start, no variable: the hook's line takes {idle * 1e3:.2f} ms")
    plain, capped = _alternate("pass", armed, 100)
    print(
        f"Python's start, one variable: {plain * 1e3:.1f} ms without, {(capped - plain) * 1e3:+.2f} ms with"
    )
    plain, capped = _alternate("import torch; torch.ones(1, device='cuda').item()", armed, 5)
    print(f"import and first tensor: {plain:.2f} s without, {capped:.2f} s with: {capped / plain:.3f}x")


def _start(workload: str, variables: dict[str, str]) -> Any:
    quiet = environment({**variables, **({"GPU_SHARE_LOG_LEVEL": "warning"} if _is_ours(variables) else {})})
    return subprocess.Popen(
        [*WORKLOAD, workload], env=quiet, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _is_ours(variables: dict[str, str]) -> bool:
    return "GPU_SHARE_MEMORY_LIMIT" in variables


def _ask(process: Any) -> str:
    print(file=process.stdin, flush=True)
    return str(process.stdout.readline())


def _alternate(code: str, variables: dict[str, str], times: int) -> tuple[float, float]:
    """Median seconds without and with `variables`, after a round that warms the file cache."""

    def seconds(added: dict[str, str]) -> float:
        environ, begin = environment(added), time.perf_counter()
        subprocess.run([sys.executable, "-c", code], env=environ, check=True, capture_output=True)
        return time.perf_counter() - begin

    plain, capped = zip(*[(seconds({}), seconds(variables)) for _ in range(times + 1)][1:], strict=True)
    return statistics.median(plain), statistics.median(capped)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peaks, tenants, throughput, start)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no such part: {', '.join(unknown)}; choose from {', '.join(parts)}")
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
