"""The PyTorch programs that the benchmarks of caps and pools run. Each prints JSON on its last line."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

MIB = 1 << 20


def _own_cap() -> None:
    """PyTorch's own cap, for the comparison."""
    if size := os.environ.get("OWN_CAP_MIB"):
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(int(size) * MIB / total)


def _training_step(batch: int) -> Callable[[], None]:
    import torchvision

    model = torchvision.models.resnet50().cuda()
    images = torch.randn(batch, 3, 224, 224, device="cuda")

    def step() -> None:
        model.zero_grad()
        model(images).sum().backward()

    return step


def _fill(blocks: list[object]) -> None:
    try:
        while True:
            blocks.append(torch.empty(32 * MIB, dtype=torch.uint8, device="cuda"))
    except (torch.cuda.OutOfMemoryError, torch.AcceleratorError):  # the second: no room even for a context
        time.sleep(0.1)  # for the sampler


def train_and_fill() -> Any:
    _own_cap()
    _training_step(4)()
    torch.cuda.synchronize()
    blocks: list[object] = []
    _fill(blocks)
    # What the allocator got, to the last 2 MiB.
    try:
        while True:
            blocks.append(torch.empty(MIB, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        time.sleep(0.1)
    return torch.cuda.memory_reserved() // MIB


def tenant() -> Any:
    """Waits for its turn, fills up, and holds its memory until stdin closes."""
    print("ready", flush=True)
    sys.stdin.readline()
    blocks: list[object] = []
    try:
        _own_cap()
        torch.ones(256, 256, device="cuda") @ torch.ones(256, 256, device="cuda")
        _fill(blocks)
    except RuntimeError:
        pass  # the card is full
    print(len(blocks) * 32, flush=True)
    return sys.stdin.read()


def throughput() -> Any:
    """Says the card's size, then times five training steps at each line on stdin, so that processes take turns."""
    step = _training_step(32)
    step()
    print(torch.cuda.mem_get_info()[1] // MIB, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(5):
            step()
        torch.cuda.synchronize()
        print(json.dumps({"training step": (time.perf_counter() - start) / 5 * 1e6}), flush=True)


def give_back() -> Any:
    """A worker that peaks at 6 GiB: what the card shows before, and after `trim` or `scratch`."""
    from watching import shown

    import gpu_share

    model = torch.nn.Linear(4096, 4096).cuda()

    def job(rows: int) -> torch.Tensor:
        with torch.no_grad():
            hidden = model(torch.ones(rows, 4096, device="cuda")).relu()
            hidden = model(hidden) + 1
            return hidden[:128].clone()  # a 2 MiB result that outlives the job

    job(98_304)  # loads the kernels
    gpu_share.trim()
    figures = {"before": shown(os.getpid())}
    job(98_304 * 4 // 3)
    figures["peak"] = shown(os.getpid())
    figures["freed"] = gpu_share.trim() // MIB
    figures["after trim"] = shown(os.getpid())
    with gpu_share.scratch(retain="1GiB"):
        result = job(98_304 * 4 // 3)
    figures["after scratch"] = shown(os.getpid())
    figures["result is valid"] = bool(torch.allclose(result, job(128), atol=1e-3))
    return figures


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
