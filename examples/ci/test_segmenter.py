"""Memory tests for a small page segmenter. Run them with `pytest --gpu-memory-report`."""

from typing import Any

import pytest
import torch


@pytest.fixture(scope="module")
def segmenter() -> torch.nn.Module:
    """Scores each pixel as background, text or picture. Its weights outlive a test, and are no leak."""
    layers = [torch.nn.Linear(3, 32, bias=False), torch.nn.ReLU(), torch.nn.Linear(32, 3, bias=False)]
    return torch.nn.Sequential(*layers).requires_grad_(False).cuda()


def segment(segmenter: torch.nn.Module, height: int, width: int) -> torch.Tensor:
    scores: torch.Tensor = segmenter(torch.rand(height * width, 3, device="cuda"))
    return scores.view(height, width, 3)


@pytest.mark.gpu_memory("2GiB")
@pytest.mark.parametrize(("height", "width"), [(877, 620), (1754, 1240)], ids=["75dpi", "150dpi"])
def test_an_a4_page_fits_in_two_gibibytes(segmenter: torch.nn.Module, height: int, width: int) -> None:
    assert segment(segmenter, height, width).shape == (height, width, 3)


def test_a_poster_is_refused(segmenter: torch.nn.Module, gpu_memory: Any) -> None:
    gpu_memory.cap("2GiB")
    with pytest.raises(torch.cuda.OutOfMemoryError):
        segment(segmenter, 5000, 4000)
    assert gpu_memory.peak <= gpu_memory.limit
