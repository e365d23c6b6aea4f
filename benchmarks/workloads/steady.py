"""A worker that knows nothing of gpu-share, and works as fast as it can: python steady.py KIND

For each number on stdin it works for that many seconds. It answers with its steps a second, its last result,
and whether it is an MPS client. Each step waits for its result, so the worker is idle whenever it reads or ends.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], float]
_MPS_ENABLED = 133


def crnn() -> Callable[[Any], Any]:
    """A small network for text lines that are 48 pixels high."""
    from torch import nn

    layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features, lstm = nn.Sequential(*layers).cuda(), nn.LSTM(64 * 12, 200, 2, bidirectional=True).cuda()
    return lambda lines: lstm(features(lines).permute(3, 0, 1, 2).flatten(2))[0]


def line() -> Step:
    """A small CRNN on eight text lines."""
    model, lines = crnn(), torch.randn(8, 1, 48, 800).cuda()
    return lambda: model(lines).abs().mean().item()


def page() -> Step:
    """ResNet-50 on one page."""
    import torchvision

    model, image = (
        torchvision.models.resnet50().half().eval().cuda(),
        torch.randn(1, 3, 1344, 896).half().cuda(),
    )
    return lambda: model(image).float().abs().mean().item()


def segment() -> Step:
    """kraken's own segmentation network on an A4 page."""
    from importlib.resources import files

    from kraken.lib.vgsl import TorchVGSLModel

    network = TorchVGSLModel.load_model(files("kraken") / "blla.mlmodel").nn.eval().cuda()
    image = torch.rand(1, 3, 1800, 1272).cuda()
    return lambda: network(image)[0].abs().mean().item()


def trocr() -> Step:
    """A TrOCR of the base size, with random weights, on eight text lines."""
    import transformers

    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(image_size=384), transformers.TrOCRConfig(cross_attention_hidden_size=768)
    )
    with torch.device("cuda"):
        model = transformers.VisionEncoderDecoderModel(config).half().eval()
    lines = torch.randn(8, 3, 384, 384).half().cuda()
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "decoder_start_token_id": 2, "pad_token_id": 1}
    return lambda: float(model.generate(lines, **options).sum().item())


def driver() -> Step:
    """Needs no framework, so it also runs on a simulated card."""
    from worker import driver_worker

    answer = driver_worker(1 << 20)
    return lambda: answer(0)[0]


def is_mps_client() -> int:
    found = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(found), _MPS_ENABLED, 0)
    return found.value


def serve(step: Step) -> None:
    step()
    print(step(), os.getpid(), flush=True)
    for request in sys.stdin:
        began, steps, result = time.perf_counter(), 0, 0.0
        while (took := time.perf_counter() - began) < float(request):
            result, steps = step(), steps + 1
        print(steps / took, result, is_mps_client(), flush=True)


if __name__ == "__main__":
    if sys.argv[1] != "driver":
        import torch

        torch.manual_seed(0)
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
    serve(globals()[sys.argv[1]]())
