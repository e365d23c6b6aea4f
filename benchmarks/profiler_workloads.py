"""The programs that the profiler's benchmarks run: `python benchmarks/profiler_workloads.py NAME`.

The models are torchvision's and transformers' own, with random weights, so that nothing is downloaded.
"""

import sys
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def detector() -> None:
    """Faster R-CNN with a ResNet-50 FPN, on batches of four 800 x 1216 images."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval().to(DEVICE)
    with torch.inference_mode():
        for _ in range(3):
            found = model([torch.rand(3, 800, 1216, device=DEVICE) for _ in range(4)])
            print(sum(len(each["boxes"]) for each in found), "boxes")


def transformer() -> None:
    """GPT-2 (124M), trained with AdamW on batches of 4 x 512 tokens."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(DEVICE):
        model = GPT2LMHeadModel(GPT2Config()).train()
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        tokens = torch.randint(50257, (4, 512), device=DEVICE)
        output = model(tokens, labels=tokens)
        output.loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        print(f"loss {output.loss.item():.2f}")


def resnet() -> None:
    """ResNet-50 training at batch 64. For each number on stdin, runs that many steps and prints the seconds."""
    from torchvision.models import resnet50

    model = resnet50().to(DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = torch.rand(64, 3, 224, 224, device=DEVICE), torch.randint(1000, (64,), device=DEVICE)
    for line in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(line)):
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimiser.step()
            loss.item()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"detector": detector, "transformer": transformer, "resnet": resnet}[sys.argv[1]]()
