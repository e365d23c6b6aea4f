"""Reads one document, and knows nothing of gpu-share: python document.py torch|driver SEED SIZE...

Each SIZE is a page, as a multiple of A4's area. It prints a number for each page and model, and whether it was an
MPS client. It waits for its kernels before it ends, also after an error.
"""

import ctypes
import json
import sys
from collections.abc import Iterator, Sequence

from steady import crnn, is_mps_client

A4 = (1344, 896)
LINES_ON_A_PAGE, LINES_AT_ONCE, LINE = 32, 8, (48, 800)

Answers = Iterator[dict[str, float]]


def torch_pages(seed: int, sizes: Sequence[float]) -> Answers:
    """ResNet-50 looks at the whole page, and a small CRNN at its text lines. The images come from the CPU."""
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    layout, text = torchvision.models.resnet50().half().eval().cuda(), crnn()
    torch.manual_seed(seed)
    for size in sizes:
        # Pages differ in brightness, so that each has its own answer.
        white, sides = int(torch.randint(64, 256, ())), [round(side * size**0.5) for side in A4]
        page = torch.randint(white, (1, 1, *sides), dtype=torch.uint8).cuda()
        lines = torch.randint(white, (LINES_ON_A_PAGE, 1, *LINE), dtype=torch.uint8).cuda()
        yield {
            "layout": layout(page.half().repeat(1, 3, 1, 1) / 255).float().abs().mean().item(),
            "text": sum(text(some / 16).abs().mean().item() for some in lines.split(LINES_AT_ONCE)),
        }


def driver_pages(seed: int, sizes: Sequence[float]) -> Answers:
    """For the simulated driver: a model of 500 MiB, and 160 MiB and a few kernels for each A4."""
    from paced import simulated_page
    from worker import driver_worker

    add, kernels, driver = driver_worker(500 << 20), simulated_page(), ctypes.CDLL("libcuda.so.1")
    for size in sizes:
        page = ctypes.c_void_p()
        if driver.cuMemAlloc_v2(ctypes.byref(page), ctypes.c_size_t(int(size * 160) << 20)):
            raise MemoryError(f"no room for a page of {size} times A4")
        assert not kernels()
        assert not driver.cuMemFree_v2(page)
        yield {"sum": add(seed)[1]}


if __name__ == "__main__":
    try:
        pages = list(globals()[f"{sys.argv[1]}_pages"](int(sys.argv[2]), list(map(float, sys.argv[3:]))))
    finally:
        # An MPS client that ends with kernels in flight can harm the others. Without a context this does nothing.
        ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
    answers = {model: [page[model] for page in pages] for model in pages[0]}
    print(json.dumps({"answers": answers, "is_mps_client": bool(is_mps_client())}))
