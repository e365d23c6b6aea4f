"""The real frameworks' data is swapped out of the simulated card, and comes back."""

import sys
import time

import pytest

from rig import Worker
from support.adapters.child import _PRELUDE
from support.sharing.floor import SOON, ends
from support.sharing.swapping import CARD, CONTEXT, push_out
from support.whole_cap.programs import FRAMEWORKS, RUNTIMES

SERVES = """
import numpy
data = numpy.arange(1 << 22, dtype="float32")
kept = {keep}
print("ok", 0, flush=True)
for line in sys.stdin:
    {work}
    print("ok", int(numpy.array_equal({read}, data)), flush=True)
"""
SESSION = "onnxruntime.InferenceSession(models.hungry(), providers=['CUDAExecutionProvider'])"
PROGRAMS = {
    "torch": ("torch.from_numpy(data).cuda()", "take(64)", "kept.cpu()"),
    "cupy": ("cupy.asarray(data)", "take(64)", "kept.get()"),
    # JAX keeps an array's value once it has been read, so each request reads another.
    "jax": ("[jax.device_put(data).block_until_ready() for _ in range(2)]", "take(64)", "kept.pop()"),
    "tensorflow": ("[tf.identity(tf.constant(data)) for _ in range(2)]", "take(64)", "kept.pop().numpy()"),
    "onnxruntime": (
        f"onnxruntime.OrtValue.ortvalue_from_numpy(data, 'cuda'), {SESSION}",
        "models.take(kept[1], 64)",
        "kept[0].numpy()",
    ),
}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def serving(site, name, idle, **variables):
    keep, work, read = PROGRAMS[name]
    code = _PRELUDE + FRAMEWORKS[name] + SERVES.format(keep=keep, work=work, read=read)
    flags = ["--memory", "768MiB", "--idle", idle, "--", sys.executable, "-c", code]
    worker = Worker(site.start(*flags, env=SOON | variables, framework=RUNTIMES.get(name)))
    assert worker.answer(240) == "ok 0", ends(worker)
    return worker


@pytest.mark.parametrize(("name", "variables"), [*((name, {}) for name in PROGRAMS), ("torch", EXPANDABLE)])
def test_an_unmodified_worker_is_swapped_and_comes_back_with_its_data(floor, name, variables):
    site = floor([CARD], context=CONTEXT)
    worker = serving(site, name, "swap", **variables)
    for _ in range(2):
        push_out(site, CONTEXT + 8).communicate()
        assert site.gpu.used() <= CONTEXT + 8
        assert worker.ask("work") == 1
    assert ends(worker)[0] == 0


@pytest.mark.parametrize("idle", ["swap", "park"])
@pytest.mark.parametrize("name", ["tensorflow", "jax"])
def test_a_frameworks_own_threads_do_not_bring_an_idle_worker_back(floor, name, idle):
    """XLA, which both use, has a thread that looks at its streams every few seconds."""
    site = floor([CARD], context=CONTEXT)
    worker = serving(site, name, idle)
    time.sleep(6 if idle == "park" else 0)  # that thread's first look chooses a GPU, which wakes a parked job
    push_out(site, CONTEXT + 8 if idle == "swap" else 0).communicate()
    away = site.gpu.used()
    time.sleep(12)
    assert site.gpu.used() == away <= CONTEXT + 8
    assert worker.ask("work") == 1
    assert ends(worker)[0] == 0
