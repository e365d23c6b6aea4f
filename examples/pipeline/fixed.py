"""The same work as wasteful.py. One name is reused, so each buffer goes when the next stage has read it."""

import argparse

import stages
import torch


def clean(batch: int, options: argparse.Namespace) -> torch.Tensor:
    pages = stages.scan(batch, options)
    pages = stages.normalise(pages)
    pages = stages.denoise(pages)
    pages = stages.sharpen(pages)
    return stages.ink_per_row(pages)


if __name__ == "__main__":
    options = stages.arguments()
    print(stages.digest([clean(batch, options) for batch in range(options.batches)]))
