"""The constructed pair in examples/pipeline."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import gpu_share

FOLDER = Path(__file__).parents[2] / "examples" / "pipeline"


def test_the_fixed_twin_saves_what_was_predicted_and_gives_the_same_output(monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(sys, "argv", ["", "--device", "cpu", "--pages", "8"])
    with gpu_share.profile("cpu") as wasteful:
        runpy.run_path(str(FOLDER / "wasteful.py"), run_name="__main__")
    with gpu_share.profile("cpu") as fixed:
        runpy.run_path(str(FOLDER / "fixed.py"), run_name="__main__")
    first, second = capsys.readouterr().out.split()
    assert first == second
    assert wasteful.peak - fixed.peak == pytest.approx(16 << 20, rel=0.01)
    assert wasteful.peak - wasteful.lowest_peak == pytest.approx(wasteful.peak - fixed.peak, rel=0.05)
    assert all(finding.peak_drop < fixed.peak / 100 for finding in fixed.findings)


def profiled(tmp_path, *arguments):
    command = [sys.executable, "-m", "gpu_share", "profile", "--json", *arguments]
    return json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.gpu
def test_on_a_card_the_peak_falls_by_what_was_predicted(tmp_path):
    wasteful = profiled(tmp_path, "--tensors", "--", sys.executable, FOLDER / "wasteful.py")
    fixed = profiled(tmp_path, "--verify", "--", sys.executable, FOLDER / "fixed.py")
    before, after = wasteful["job"]["gpu_peak_mib"], fixed["job"]["gpu_peak_mib"]
    [analysis] = wasteful["tensors"]
    assert after <= 0.65 * before
    assert (analysis["peak"] - analysis["lowest_peak"]) >> 20 == pytest.approx(before - after, rel=0.05)
    assert fixed["verification"]["passed"]


@pytest.mark.gpu
def test_on_a_card_jax_gets_a_cap_far_below_what_it_preallocates(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_SHARE_ALLOW_GROWTH", "false")
    code = "import jax.numpy as jnp; print((jnp.ones((256, 1 << 20)) * 2).sum())"
    report = profiled(tmp_path, "--verify", "--", sys.executable, "-c", code)
    program = report["programs"][0]
    assert 2048 <= program["needed_mib"] < 2200
    assert program["recommended_cap_mib"] < 4096 < program["gpu_peak_mib"]
    assert report["verification"]["passed"]
