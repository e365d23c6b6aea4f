"""The frameworks on a real card: the benchmarks' programs, held to the promise."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
USUAL_ERRORS = {
    "torch": "OutOfMemoryError",
    "tensorflow": "ResourceExhaustedError",
    "jax": "RESOURCE_EXHAUSTED",
    "cupy": "OutOfMemoryError",
    "onnx": "BFCArena",
}


@pytest.fixture
def smallest_caps(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("smallest_caps")


@pytest.fixture
def run(smallest_caps, tmp_path):
    """Runs steps of smallest_programs.py under `gpu-share run`. They must succeed, and stay within the cap."""

    def run(steps, mode="gpu-share", cap=2048, **variables):
        case = smallest_caps.case(steps, mode, cap, **variables)
        [result] = smallest_caps.run_all(smallest_caps.Bench(tmp_path), [case])
        print(f"{steps}, {mode}: {result.peak} of {cap} MiB, {result.answer}")
        assert result.status == 0, result.errors
        assert 0 < result.peak <= cap
        return result.answer

    return run


@pytest.mark.parametrize("framework", USUAL_ERRORS)
def test_most_of_the_cap_is_left_for_data_and_then_comes_the_usual_error(run, framework):
    answer = run(
        "onnx_libraries onnx_fill" if framework == "onnx" else f"{framework}_basics {framework}_fill"
    )
    assert answer["data"] >= 1280
    assert USUAL_ERRORS[framework] in answer["error"]


@pytest.mark.parametrize("framework", ["tensorflow", "onnx"])
def test_the_adapter_alone_holds_the_cap(run, framework):
    settings = {"GPU_SHARE_MEMORY_LIMIT": "2GiB", "GPU_SHARE_GUARD": "off", "GPU_SHARE_STRICT": "true"}
    assert run(f"{framework}_libraries {framework}_fill", "bare", **settings)["data"] >= 512


@pytest.mark.parametrize("framework", USUAL_ERRORS)
def test_libraries_start_after_the_cap_was_filled(run, framework):
    """TensorFlow gives nothing back, and only a larger cap can spare the room for its cuSOLVER."""
    cap = 3072 if framework == "tensorflow" else 2048
    assert run(f"{framework}_fill free_a_little {framework}_libraries", cap=cap)["data"] >= 1024


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_a_fraction_is_of_the_real_card(run, framework):
    assert run(f"{framework}_fraction {framework}_fill")["data"] >= 1280


@pytest.mark.parametrize("program", ["sized_from_free", "sized_from_nvidia_smi"])
def test_what_is_called_free_can_be_allocated(run, program):
    assert run(program)["data"] > 1024


@pytest.mark.parametrize("mode", ["gpu-share", "lean"])
def test_a_stack_that_would_pass_the_cap_is_refused_and_the_process_goes_on(run, mode):
    answer = run("big_stack", mode)
    assert ("OUT_OF_MEMORY" in answer["error"], answer["afterwards"]) == (True, 1)
    assert run("big_stack", mode, 3072) == {"result": 25}


def test_a_graph_whose_stacks_would_pass_the_cap_is_refused(run):
    answer = run("big_stack_in_a_graph", cap=3072)
    assert ("out of memory" in answer["error"], answer["afterwards"]) == (True, 1)
    assert run("big_stack_in_a_graph", cap=4096) == {"result": 25}


def test_jax_and_cupy_stay_under_a_cap_that_their_own_limits_pass():
    """The benchmark fails unless every process exits cleanly."""
    command = [sys.executable, BENCHMARKS / "frameworks.py", "--json"]
    rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for row in rows:
        assert (row["peak"] > 2048) == (row["mode"] == "its own cap"), row
        assert row["arrays"] >= 512, row
        assert USUAL_ERRORS[row["framework"]] in row["error"], row
    [trimmed] = [row for row in rows if (row["framework"], row["mode"]) == ("cupy", "adapter and guard")]
    assert trimmed["trimmed"] <= trimmed["full"] - trimmed["arrays"] + 32
