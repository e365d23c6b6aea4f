"""The framework programs that guard.py measures: `python guard_workloads.py NAME...` prints JSON."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

BLOCK = 32 << 20
CEILING = 8192 << 20  # where a program that nobody refuses stops
kept: list[Any] = []


def fill(allocate: Callable[[], Any]) -> str:
    """Keep blocks until one is refused, and name the error."""
    try:
        for _ in range(CEILING // BLOCK):
            kept.append(allocate())
    except Exception as error:
        return type(error).__name__
    return "never refused"


def torch_libraries() -> str:
    import torch

    try:
        square = torch.ones(256, 256, device="cuda")
        image, kernel = torch.ones(1, 8, 64, 64, device="cuda"), torch.ones(8, 8, 3, 3, device="cuda")
        (square @ square).sum().item()
        torch.nn.functional.conv2d(image, kernel).sum().item()
    except RuntimeError as error:
        return f"libraries fail ({str(error).splitlines()[0][:40]})"
    return "libraries run"


def torch_fill() -> str:
    import torch

    return fill(lambda: torch.empty(BLOCK, dtype=torch.uint8, device="cuda"))


def torch_make_way() -> str:
    """Free two blocks inside PyTorch's cache: room for operands and workspace, and none on the card."""
    del kept[-2:]
    return ""


def jax_libraries() -> str:
    import jax.numpy as jnp

    (jnp.ones((256, 256)) @ jnp.ones((256, 256))).block_until_ready()
    return "libraries run"


def jax_fill() -> str:
    import jax.numpy as jnp

    return fill(lambda: jnp.zeros(BLOCK, dtype=jnp.uint8).block_until_ready())


def cupy_libraries() -> str:
    import cupy

    float((cupy.ones((256, 256)) @ cupy.ones((256, 256))).sum())
    return "libraries run"


def cupy_fill() -> str:
    import cupy

    return fill(lambda: cupy.empty(BLOCK, dtype=cupy.uint8))


def four_children(*steps: str) -> str:
    """Run the steps in four children, which wait for each other at each of two `wait` steps."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children: list[Any] = [subprocess.Popen([sys.executable, __file__, *steps], **pipes) for _ in range(4)]
    for _ in range(2):
        for child in children:
            child.stdout.readline()
        time.sleep(0.5)
        for child in children:
            print(file=child.stdin, flush=True)
    ends = {json.loads(child.communicate()[0] or "{}").get("end", "crash") for child in children}
    return " | ".join(sorted(ends))


def children_load_then_fill() -> str:
    return four_children("torch_libraries", "wait", "torch_fill", "wait")


def children_fill_then_load() -> str:
    return four_children("torch_start", "wait", "torch_fill", "torch_make_way", "torch_libraries", "wait")


def torch_start() -> str:
    import torch

    kept.append(torch.empty(BLOCK, dtype=torch.uint8, device="cuda"))
    return ""


def wait() -> str:
    print(flush=True)
    sys.stdin.readline()
    return ""


def training() -> str:
    import torch

    torch.manual_seed(0)
    layers = [
        torch.nn.Conv2d(3, 16, 3),
        torch.nn.ReLU(),
        torch.nn.Flatten(),
        torch.nn.Linear(16 * 30 * 30, 4),
    ]
    model = torch.nn.Sequential(*layers).cuda()
    images, labels = torch.randn(64, 3, 32, 32).cuda(), torch.randint(4, (64,)).cuda()
    optimizer, losses = torch.optim.Adam(model.parameters()), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return verdict(losses[-1] < losses[0] / 2)


def cuda_graphs() -> str:
    import torch

    values, graph = torch.ones(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = values
        for _ in range(200):  # 3 GiB of temporaries in all, of which two live at a time
            result = result + 1
    values.fill_(5)
    graph.replay()
    graph.replay()
    return verdict(result[0].item() == 205)


def compiled() -> str:
    import torch

    values = torch.randn(1024, device="cuda")
    return verdict(
        torch.allclose(torch.compile(lambda x: x.sin() * 2 + 1)(values), values.sin() * 2 + 1, atol=1e-5)
    )


def profiler() -> str:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch_libraries()
    return verdict(any(event.device_time_total for event in profile.key_averages()))


def nccl() -> str:
    import torch
    import torch.distributed as distributed

    values = torch.ones(1024, device="cuda")
    with tempfile.TemporaryDirectory() as folder:
        distributed.init_process_group("nccl", init_method=f"file://{folder}/store", rank=0, world_size=1)
        distributed.all_reduce(values)
        distributed.destroy_process_group()
    return verdict(values.sum().item() == 1024)


def add_one(tensor: Any) -> None:
    tensor.add_(1).sum().item()


def shared_tensor() -> str:
    import torch

    values = torch.zeros(1024, device="cuda")
    child = torch.multiprocessing.get_context("spawn").Process(target=add_one, args=(values,))
    child.start()
    child.join()
    return verdict(values.sum().item() == 1024)


def card_size() -> str:
    import torch

    return verdict(
        torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1] == 2 << 30
    )


def verdict(correct: bool) -> str:
    return "works" if correct else "WRONG RESULT"


if __name__ == "__main__":
    ends = [globals()[name]() for name in sys.argv[1:]]
    time.sleep(0.5)  # for the sampler
    print(json.dumps({"end": ", ".join(filter(None, ends))}))
