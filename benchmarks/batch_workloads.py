"""The PyTorch programs that the batch benchmarks start. They know nothing of gpu-share.

python benchmarks/batch_workloads.py mlp|convnet|attention MIB
python benchmarks/batch_workloads.py pages FOLDER NAME
"""

import io
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _model(kind: str) -> tuple[nn.Module, tuple[int, ...]]:
    if kind == "convnet":
        return nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)), (16, 3, 64, 64)
    if kind == "attention":
        return nn.TransformerEncoderLayer(256, 4, 1024), (128, 8, 256)
    return nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 10)), (256, 1024)


def train(kind: str, mebibytes: int) -> None:
    """Keep a data set of this size on the GPU, and take 20 steps of gradient descent on it."""
    model, shape = _model(kind)
    data = torch.randn((mebibytes << 18) // torch.Size(shape).numel(), *shape, device=DEVICE)
    model.to(DEVICE)
    for step in range(20):
        model(data[step % len(data)]).square().mean().backward()
        for weights in model.parameters():
            weights.data -= 0.01 * weights.grad
        model.zero_grad()
    print(next(model.parameters()).sum().item())


def pages(folder: Path, name: str) -> None:
    """Decode a page on the CPU and run ResNet-50 on it, over and over, in the windows of time given to us."""
    import torchvision
    from PIL import Image

    torch.set_num_threads(1)
    model, encoded = torchvision.models.resnet50().eval().to(DEVICE), (folder / "page.png").read_bytes()

    @torch.inference_mode()
    def process() -> None:
        image = Image.open(io.BytesIO(encoded)).resize((724, 1024))
        pixels = torchvision.transforms.functional.pil_to_tensor(image).to(DEVICE)
        model(pixels.expand(1, 3, -1, -1) / 255).argmax().item()

    process()
    (folder / f"{name}.ready").touch()
    while not (schedule := folder / "windows.json").exists():
        time.sleep(0.1)
    windows, rates = json.loads(schedule.read_text()), []
    for start, end in windows[name.partition("-")[0]]:
        time.sleep(max(0, start - time.time()))
        count = 0
        while not count or time.time() < end:
            process()
            count += 1
        rates.append(count / (time.time() - start))
    time.sleep(max(0, windows["end"] - time.time()))  # our exit would slow the other team's last window
    (folder / f"{name}.rates").write_text(json.dumps({"device": DEVICE.type, "rates": rates}))


if __name__ == "__main__":
    if sys.argv[1] == "pages":
        pages(Path(sys.argv[2]), sys.argv[3])
    else:
        train(sys.argv[1], int(sys.argv[2]))
