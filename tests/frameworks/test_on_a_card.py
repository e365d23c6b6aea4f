"""JAX and CuPy on a real card: the benchmark's cases, held to the promise."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "frameworks.py"
USUAL_ERRORS = {"jax": "RESOURCE_EXHAUSTED", "cupy": "OutOfMemoryError"}


@pytest.fixture(scope="module")
def results():
    """The benchmark fails unless every process exits cleanly."""
    output = subprocess.run([sys.executable, BENCHMARK, "--json"], stdout=subprocess.PIPE, check=True).stdout
    return {(row["framework"], row["mode"]): row for row in json.loads(output)}


@pytest.mark.parametrize("mode", ["adapter alone", "adapter and guard"])
@pytest.mark.parametrize("framework", ["jax", "cupy"])
def test_the_process_stays_under_a_cap_that_the_frameworks_own_limit_passes(results, framework, mode):
    row = results[framework, mode]
    assert row["peak"] <= 2048 < results[framework, "its own cap"]["peak"]
    assert row["arrays"] >= 512
    assert USUAL_ERRORS[framework] in row["error"]


@pytest.mark.parametrize("mode", ["the same, no growth", "the same, cuda_async"])
def test_jax_ends_in_its_usual_error_under_the_guard_however_it_allocates(results, mode):
    assert results["jax", mode]["peak"] <= 2048
    assert USUAL_ERRORS["jax"] in results["jax", mode]["error"]


def test_trim_gives_cupys_cache_back_to_the_card(results):
    row = results["cupy", "adapter and guard"]
    assert row["trimmed"] <= row["full"] - row["arrays"] + 32
