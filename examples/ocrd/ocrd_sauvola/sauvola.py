"""Sauvola's threshold in PyTorch, in strips that fit the memory at hand."""

import numpy
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

_BYTES_PER_PIXEL = 64  # eight float32 temporaries, and as much again to spare
_LARGEST_DEVIATION = 128


def binarize(image: Image.Image, radius: int, k: float, room: int | None) -> Image.Image:
    """The image in black and white, using at most about `room` bytes at a time."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gray = torch.from_numpy(numpy.array(image.convert("L")))
    rows = image.height if room is None else max(1, room // (_BYTES_PER_PIXEL * image.width) - 2 * radius)
    strips = []
    for top in range(0, image.height, rows):
        margin = min(top, radius)  # a strip needs its neighbours' rows to give the same result
        strip = gray[top - margin : top + rows + radius].to(device)
        strips.append(_is_paper(strip.float(), radius, k)[margin : margin + rows].cpu().numpy())
    return Image.fromarray(numpy.concatenate(strips))


def _is_paper(gray: torch.Tensor, radius: int, k: float) -> torch.Tensor:
    mean = _local_mean(gray, radius)
    deviation = (_local_mean(gray * gray, radius) - mean * mean).clamp(min=0).sqrt()
    return gray > mean * (1 + k * (deviation / _LARGEST_DEVIATION - 1))


def _local_mean(values: torch.Tensor, radius: int) -> torch.Tensor:
    window = 2 * radius + 1
    across = avg_pool2d(values[None], (1, window), 1, (0, radius), count_include_pad=False)
    return avg_pool2d(across, (window, 1), 1, (radius, 0), count_include_pad=False)[0]
