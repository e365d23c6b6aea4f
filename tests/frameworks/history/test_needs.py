"""What the real frameworks need, apart from what they cache."""

import sys

import pytest

from support.history.clerk import MIB

# No block fits in an earlier one's place, so a cache keeps them all.
GROWING = "for mib in (100, 200, 300, 400):\n    take(mib << 20)\n"
PROGRAMS = {
    "torch": "import torch\ntake = lambda n: torch.empty(n, dtype=torch.uint8, device='cuda')",
    "cupy": "import cupy\nwheels.connect('cupy')\ntake = lambda n: cupy.empty(n, 'uint8')",
    "jax": "import jax, numpy\nwheels.connect('jax')\n"
    "take = lambda n: jax.device_put(numpy.zeros(n, 'uint8')).block_until_ready()",
    "tensorflow": "import tensorflow as tf\n"
    "take = lambda n: tf.raw_ops.Empty(shape=[n >> 20, 1 << 18], dtype='float32')",
}


def run(clerk, name, code, cap="4GiB", **variables):
    framework = name if name in ("torch", "tensorflow") else None
    code = f"from rig import wheels\n{PROGRAMS[name]}\n{code}"
    clerk.python(code, env={"GPU_SHARE_MEMORY_LIMIT": cap, **variables}, framework=framework)
    return clerk.jobs()[-1]


@pytest.mark.parametrize(
    ("name", "most"), [("torch", 710), ("cupy", 710), ("jax", 1600), ("tensorflow", 1100)]
)
def test_the_need_leaves_out_the_cache(clerk, name, most):
    # JAX frees an array at a time of its own, so its cache is made plain by having it take all in advance.
    job = run(clerk, name, GROWING, XLA_PYTHON_CLIENT_PREALLOCATE="true")
    assert 700 <= job["needed"] // MIB <= most
    assert job["peak"] > job["needed"] + 100 * MIB


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_cap_that_only_cuts_the_cache_refuses_nothing_and_so_is_not_raised(clerk, name):
    """The blocks and the context come to 1,300 MiB. A refusal on record would raise `auto` by half at each run."""
    job = run(clerk, name, GROWING, cap="768MiB")
    assert (job["outcome"], job["refusals"]) == ("succeeded", 0)


def test_what_is_taken_in_advance_is_not_needed_and_a_forked_worker_counts(clerk):
    code = "import multiprocessing\nworker = multiprocessing.get_context('fork').Process(target=take, args=[200 << 20])"
    job = run(clerk, "torch", f"{code}\nworker.start(); worker.join()", GPU_SHARE_ALLOW_GROWTH="false")
    assert (job["needed"] // MIB, job["peak"] // MIB > 3000) == (500, True)


def test_a_refusal_by_jaxs_own_allocator_is_on_record(clerk):
    code = f"from rig import wheels\n{PROGRAMS['jax']}\ntake(600 << 20)"
    done = clerk.python(code, env={"GPU_SHARE_MEMORY_LIMIT": "1GiB"}, check=False)
    assert "gpu-share: your cap of 1,024 MiB" in done.stderr
    assert clerk.jobs()[0]["outcome"] == "refused"


def test_a_refusal_by_pytorchs_own_limit_gives_the_three_sizes(clerk):
    code = f"{PROGRAMS['torch']}\nkept = take(400 << 20)\ntake(3000 << 20)"
    done = clerk.command(
        "run", "--memory", "2GiB", sys.executable, "-c", code, framework="torch", check=False
    )
    assert "This process asked for 3,000 MiB while holding 700 MiB." in done.stderr
    assert done.stderr.splitlines()[-1] == (
        "gpu-share: the job asked for 3,000 MiB while holding 700 MiB, and its cap is 2,048 MiB; "
        "if that is why it failed, raise --memory"
    )
    assert clerk.jobs()[0]["refusals"] == 1


def test_an_error_that_both_the_guard_and_the_adapter_see_is_one_refusal(clerk):
    """PyTorch's own limit allows the tensor. The guard refuses it and its retry, for what another process holds."""
    code = f"""{PROGRAMS["torch"]}
import subprocess
other = subprocess.Popen(["take", "1200", "hold"], stdin=-1, stdout=-1)
other.stdout.readline()
take(1000 << 20)"""
    done = clerk.command(
        "run", "--memory", "2GiB", sys.executable, "-c", code, framework="torch", check=False
    )
    assert "1,000 MiB while holding 300 MiB beside 1,200 MiB" in done.stderr.splitlines()[-1]
    assert clerk.jobs()[0]["refusals"] == 1


def test_a_job_under_run_is_not_told_to_use_run_when_the_card_is_full(clerk):
    code = f"{PROGRAMS['torch']}\ntake(1)\nprint(flush=True)\ninput()\ntake(1000 << 20)"
    job = clerk.start("--memory", "2GiB", sys.executable, "-c", code, framework="torch")
    job.stdout.readline()
    clerk.gpu.set_others(7500)
    errors = job.communicate("\n")[1]
    assert "Programs without a reservation have taken this job's room" in errors
    assert "gpu-share run" not in errors


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_larger_input_than_auto_has_seen_runs_on_borrowed_room(clerk, name):
    run(clerk, name, "take(200 << 20)")
    run(clerk, name, "take(900 << 20)", cap="auto", GPU_SHARE_RESERVE="true")
    first, second = clerk.jobs(2)
    assert (second["outcome"], second["refusals"]) == ("succeeded", 0)
    assert second["peak"] > 1.2 * first["needed"]
