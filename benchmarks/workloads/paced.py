"""A program that knows nothing of gpu-share, and times itself: python paced.py KIND

KIND names one of the functions below. Each line of stdin gives seconds and a pause. The program repeats its step for
that long, with the pause between steps. It prints its steps a second, the lowest and highest of its answers, and the
milliseconds of each step.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], float]


def _reader() -> Callable[[], Any]:
    """Launches ResNet-50 on one page, and returns its answer as a tensor."""
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torchvision.models.resnet50().cuda().half().eval()

    @torch.inference_mode()
    def read() -> Any:
        image = torch.ones(1, 3, 1344, 896, device="cuda", dtype=torch.half).cumsum(3).sin()
        return model(image).float().sum()

    return read


def page() -> Step:
    """ResNet-50 on one page. Launching its kernels takes the CPU longer than running them takes the card."""
    read = _reader()
    return lambda: read().item()


def graph_page() -> Step:
    """The same as one CUDA graph, so that its time is the card's."""
    import torch

    read, graph = _reader(), torch.cuda.CUDAGraph()
    read()
    with torch.cuda.graph(graph):
        answer = read()

    def step() -> float:
        graph.replay()
        return answer.item()

    step.weights = read  # the graph does not keep them alive
    return step


def train() -> Step:
    """ResNet-50, forwards and backwards, on 128 images."""
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, images = torchvision.models.resnet50().cuda(), torch.randn(128, 3, 224, 224, device="cuda")

    def step() -> float:
        with torch.autocast("cuda"):
            loss = model(images).sum()
        loss.backward()
        return loss.item()

    return step


def jax() -> Step:
    """The gradient of 32 dense layers, which XLA may launch as graphs."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp

    key = jax.random.key(0)
    layers = [jax.random.normal(each, (2048, 2048)) / 45 for each in jax.random.split(key, 32)]
    batch = jax.random.normal(key, (4096, 2048))

    def loss(layers: list, values: object) -> object:
        for layer in layers:
            values = jnp.tanh(values @ layer)
        return (values**2).mean()

    gradient = jax.jit(jax.value_and_grad(loss))
    return lambda: float(jax.block_until_ready(gradient(layers, batch))[0])


def _simulated(kernels: int) -> Step:
    """So many kernels of 1 ms, on the simulated driver."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, module, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuInit(0)
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not driver.cuCtxSetCurrent(context)
    assert not driver.cuModuleLoadData(ctypes.byref(module), b"code=0 stack=0 ms=1")
    assert not driver.cuModuleGetFunction(ctypes.byref(function), module, b"kernel")

    def step() -> float:
        failures = sum(driver.cuLaunchKernel(function, *[1] * 6, 0, None, None, None) for _ in range(kernels))
        return failures + driver.cuStreamSynchronize(None)

    return step


def simulated_page() -> Step:
    return _simulated(6)


def simulated_train() -> Step:
    return _simulated(50)


def repeat(step: Step, seconds: float, pause: float) -> list[float]:
    began, taken, answers = time.perf_counter(), [], []
    while (start := time.perf_counter()) - began < seconds:
        answers.append(step())
        taken.append((time.perf_counter() - start) * 1000)
        time.sleep(pause)
    return [len(taken) / (start - began), min(answers), max(answers), *taken]


if __name__ == "__main__":
    chosen = globals()[sys.argv[1]]()
    print(*(chosen() for _ in range(3)), os.getpid(), flush=True)
    for line in sys.stdin:
        print(*repeat(chosen, *map(float, line.split())), flush=True)
