"""The main job, from an installation outside the checkout. The other tests already run on the built wheel."""

import json
import subprocess
import sys
import venv

import pytest
from PIL import Image, ImageDraw

from support.paths import ROOT


def test_installed_from_a_git_url_the_variable_alone_caps_pytorch(simulate, tmp_path):
    repository = tmp_path / "repository"
    git = [
        "git",
        "--git-dir",
        repository,
        "--work-tree",
        ROOT,
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.com",
    ]
    sources = ["gpu_share", "adapters", "gpu_share_startup.pth", "pyproject.toml", "setup.py", "README.md"]
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    subprocess.run([*git, "add", *sources], check=True, cwd=ROOT)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "-m", "snapshot"], check=True, cwd=ROOT)
    venv.create(tmp_path / "venv", symlinks=True)
    python, [packages] = tmp_path / "venv/bin/python", (tmp_path / "venv/lib").glob("*/site-packages")
    # The dependencies come from this environment; its own .pth files are not run from there.
    (packages / "dependencies.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    install = [
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
    ]
    subprocess.run([*install, f"git+file://{repository}"], check=True, cwd=tmp_path)

    gpu = simulate()
    code = "import torch, sys; print(sys.modules['gpu_share'].__file__); torch.empty(2 << 30, device='cuda')"
    done = gpu.run(
        [python, "-c", code], env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}, framework="torch", check=False
    )
    assert done.stdout.startswith(str(packages))
    assert "is capped at 2,048 MiB" in done.stderr
    assert "the guard is off" not in done.stderr
    assert "your cap of 2,048 MiB" in done.stderr


@pytest.mark.parametrize("example", ["torch_pages.py", "tensorflow_pages.py"])
def test_the_page_examples_find_the_ink_and_say_that_there_is_no_gpu(simulate, example):
    gpu = simulate()
    page = Image.new("L", (200, 100), 250)
    ImageDraw.Draw(page).rectangle([0, 50, 199, 54], fill=10)
    page.save(gpu.folder / "page.png")
    done = gpu.run(
        [sys.executable, ROOT / "examples" / example, "page.png"], env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert json.loads(done.stdout) == {"page": "page.png", "ink": 0.05}
    assert "runs on the CPU" in done.stderr
