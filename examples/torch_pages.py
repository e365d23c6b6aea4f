"""A page processor on PyTorch: prints the share of each page that is ink.

GPU_SHARE_MEMORY_LIMIT=2GiB python examples/torch_pages.py page1.png page2.png
"""

import json
import sys

import gpu_share

# Bytes for each pixel while it is processed: the grey value, its surroundings, and temporaries.
BYTES_PER_PIXEL = 24
WINDOW = 31


def main(paths: list[str]) -> None:
    gpu_share.apply(memory_limit="4GiB")  # a default: the operator's variable or .env outranks it

    import numpy
    import torch
    from PIL import Image

    device = "cuda" if torch.cuda.is_available() else "cpu"
    for path in paths:
        page = torch.from_numpy(numpy.asarray(Image.open(path).convert("L"), dtype=numpy.float32))
        # A page too large for the cap is done in strips.
        room = gpu_share.available() if device == "cuda" else None
        rows = max(WINDOW, room // (BYTES_PER_PIXEL * page.shape[1])) if room else page.shape[0]
        ink = 0
        for strip in page.split(rows):
            grey = strip.to(device)[None]
            paper = torch.nn.functional.avg_pool2d(grey, WINDOW, 1, WINDOW // 2, count_include_pad=False)
            ink += int((grey < 0.85 * paper).sum())
        print(json.dumps({"page": path, "ink": round(ink / page.numel(), 4)}))
    print(gpu_share.report(), file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
