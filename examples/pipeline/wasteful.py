"""Gives each stage's output a name of its own, so every buffer lives until the function returns."""

import argparse

import stages
import torch


def clean(batch: int, options: argparse.Namespace) -> torch.Tensor:
    scanned = stages.scan(batch, options)
    normalised = stages.normalise(scanned)
    denoised = stages.denoise(normalised)
    sharpened = stages.sharpen(denoised)
    return stages.ink_per_row(sharpened)


if __name__ == "__main__":
    options = stages.arguments()
    print(stages.digest([clean(batch, options) for batch in range(options.batches)]))
