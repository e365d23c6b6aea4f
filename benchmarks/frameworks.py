"""JAX and CuPy under a 2 GiB cap on the first GPU, beside their own caps, and what CuPy's adapter costs.

python benchmarks/frameworks.py [--json]
"""

import json
import os
import statistics
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from watching import shown, watch

import gpu_share
from gpu_share import _devices
from gpu_share._sizes import MIB

CAP = 2048
BLOCK = 32
ADAPTER = {"GPU_SHARE_MEMORY_LIMIT": f"{CAP}MiB", "GPU_SHARE_GUARD": "off", "GPU_SHARE_STRICT": "true"}
GUARDED = {**ADAPTER, "GPU_SHARE_GUARD": "on"}


def cases() -> list[tuple[str, str, dict[str, str]]]:
    """The workload, what caps it, and its variables."""
    fraction = CAP * MIB / (_devices.visible()[0].total or 1)
    return [
        ("jax", "its own cap", {"XLA_CLIENT_MEM_FRACTION": str(fraction)}),
        ("jax", "adapter alone", ADAPTER),
        ("jax", "adapter and guard", GUARDED),
        ("jax", "the same, no growth", {**GUARDED, "GPU_SHARE_ALLOW_GROWTH": "false"}),
        ("jax", "the same, cuda_async", {**GUARDED, "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}),
        ("cupy", "its own cap", {"CUPY_GPU_MEMORY_LIMIT": str(CAP * MIB)}),
        ("cupy", "adapter alone", ADAPTER),
        ("cupy", "adapter and guard", GUARDED),
    ]


def fill(allocate: Callable[[], object]) -> dict[str, Any]:
    """Allocate until refused, or until it is clear that nothing will refuse."""
    blocks: list[object] = []
    error = None
    try:
        while len(blocks) * BLOCK < 2 * CAP:
            blocks.append(allocate())
    except Exception as refusal:
        error = f"{type(refusal).__name__}: {refusal}"
    return {"arrays": len(blocks) * BLOCK, "error": error, "full": shown(os.getpid())}


def jax_workload() -> dict[str, Any]:
    """A matrix product and the gradient of a convolution, then blocks."""
    import jax
    import jax.numpy as jnp

    assert float((jnp.ones((512, 512)) @ jnp.ones((512, 512)))[0, 0]) == 512
    images = jnp.ones((4, 3, 128, 128))
    loss = jax.grad(lambda kernel: jax.lax.conv(images, kernel, (1, 1), "SAME").sum())
    loss(jnp.ones((16, 3, 3, 3))).block_until_ready()
    return fill(lambda: jnp.zeros(BLOCK * MIB, dtype=jnp.uint8).block_until_ready())


def cupy_workload() -> dict[str, Any]:
    """A matrix product and an FFT, then blocks, then `trim`."""
    import cupy

    assert float((cupy.ones((512, 512)) @ cupy.ones((512, 512)))[0, 0]) == 512
    cupy.fft.fft2(cupy.ones((512, 512)))
    filled = fill(lambda: cupy.empty(BLOCK * MIB, dtype=cupy.uint8))
    return {**filled, "freed": gpu_share.trim() // MIB, "trimmed": shown(os.getpid())}


def cupy_cost() -> dict[str, Any]:
    """Microseconds per small array, with and without the adapter in turn. The module's setter is not watched."""
    import cupy

    allocators = {"bare": cupy.get_default_memory_pool().malloc, "capped": cupy.cuda.get_allocator()}
    small = cupy.ones(1024)
    actions = {"cupy.empty": lambda: cupy.empty(1024), "small sum": lambda: small + small}
    times: dict[str, dict[str, list[float]]] = {name: {"bare": [], "capped": []} for name in actions}
    for _ in range(21):
        for mode, allocator in allocators.items():
            cupy.cuda.memory.set_allocator(allocator)
            for name, action in actions.items():
                times[name][mode].append(timeit.timeit(action, number=1000) * 1000)
    return {
        name: {mode: statistics.median(row) for mode, row in rows.items()} for name, rows in times.items()
    }


WORKLOADS = {"jax": jax_workload, "cupy": cupy_workload, "cupy_cost": cupy_cost}


def measure(case: tuple[str, str, dict[str, str]]) -> dict[str, Any]:
    workload, mode, variables = case
    run = watch([sys.executable, __file__, workload], variables)
    return {"framework": workload, "mode": mode, **run.answer, "peak": max(run.peak, run.answer["full"])}


def main(arguments: list[str]) -> None:
    if arguments and arguments[0] in WORKLOADS:
        if "GPU_SHARE_MEMORY_LIMIT" in os.environ:
            gpu_share.apply()
        print(json.dumps(WORKLOADS[arguments[0]]()))
        return
    with ThreadPoolExecutor(len(cases())) as pool:
        rows = list(pool.map(measure, cases()))
    if arguments == ["--json"]:
        print(json.dumps(rows))
        return
    for row in rows:
        trimmed = f", {row['trimmed']} after trim()" if row.get("freed") else ""
        print(
            f"{row['framework']:<5}{row['mode']:<22}peak {row['peak']} MiB, {row['arrays']} in arrays{trimmed}"
        )
        print(f"     {str(row['error'])[:100]}")
    for name, cost in watch([sys.executable, __file__, "cupy_cost"], ADAPTER).answer.items():
        print(
            f"{name}: {cost['bare']:.2f} us bare, {cost['capped']:.2f} capped, {cost['capped'] / cost['bare']:.2f}x"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
