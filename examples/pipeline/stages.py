"""The stages of a toy page-cleaning pipeline. It is constructed to show the profiler, and cleans nothing real.

Each stage reads one batch of pages and returns another of the same size.
"""

import argparse
import hashlib

import torch


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--pages", type=int, default=16, help="in a batch")
    parser.add_argument("--side", type=int, help="of a page, in pixels (default: 4096 on a GPU, else 512)")
    found = parser.parse_args()
    found.side = found.side or (512 if found.device == "cpu" else 4096)
    return found


def scan(batch: int, options: argparse.Namespace) -> torch.Tensor:
    generator = torch.Generator(options.device).manual_seed(batch)
    return torch.rand(options.pages, options.side, options.side, generator=generator, device=options.device)


def normalise(pages: torch.Tensor) -> torch.Tensor:
    return pages.pow(0.8)


def denoise(pages: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.avg_pool2d(pages, 3, stride=1, padding=1)


def sharpen(pages: torch.Tensor) -> torch.Tensor:
    return pages.sub(0.5).mul_(12).sigmoid_()


def ink_per_row(pages: torch.Tensor) -> torch.Tensor:
    return pages.sum(dim=2).cpu()


def digest(results: list[torch.Tensor]) -> str:
    return hashlib.sha256(repr(torch.cat(results).tolist()).encode()).hexdigest()
