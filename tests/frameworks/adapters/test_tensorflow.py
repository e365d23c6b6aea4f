"""The real TensorFlow wheel on the simulated driver. Its first configuration is final, so each case is a process."""

import re
import textwrap

import pytest

from rig.pythons import both_ways

LIMIT = "GPU_SHARE_MEMORY_LIMIT"
ADAPTER_ALONE = {LIMIT: "2GiB", "GPU_SHARE_GUARD": "off"}
HELPERS = """
import os, tensorflow as tf, gpu_share
from tensorflow.python.eager import context

def config(**options):
    made = tf.compat.v1.ConfigProto(gpu_options=tf.compat.v1.GPUOptions(**options))
    made.gpu_options.experimental.disallow_retry_on_allocation_failure = True  # or each refusal takes 10 s
    return made

context.context()._config = config()

def take(mib, device=0):
    with tf.device(f"GPU:{device}"):
        return tf.raw_ops.Empty(shape=[mib << 18], dtype=tf.float32)

def fill(device=0):
    blocks = []
    try:
        while True:
            blocks.append(take(32, device))
    except tf.errors.ResourceExhaustedError as error:
        return 32 * len(blocks), str(error)

def entry(framework="tensorflow", device=0):
    return next(e for e in gpu_share.report() if (e.framework, e.device) == (framework, device))
"""
BOTH = """
    import torch
    def fill_torch():
        blocks = []
        try:
            while True:
                blocks.append(torch.empty(32 << 20, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            return blocks
"""


def run(gpu, code, env=None, framework="tensorflow", **options):
    # PyTorch for CUDA 12 must find its own libraries before TensorFlow loads the simulated ones of the same names.
    first = "import torch" if framework == "both" else ""
    return gpu.python(first + HELPERS + textwrap.dedent(code), env=env, framework=framework, **options)


def test_every_gpu_grows_to_its_cap_in_a_worker_forked_after_the_import(simulate):
    gpu = simulate(cards=[8192, 4096])
    code = """
        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        for card in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(card, True)
        assert entry().state == "waiting"
        kept = take(64)
        assert entry().used < 512 << 20
        assert round(gpu_share.available() / 2**20) == 3280 - 64
        got, message = fill(1)
        assert got == 1216 and "your cap of 2,048 MiB on GPU 1" in message, (got, message)
        assert fill(0)[0] >= 3168 and entry().state == "enforced"
        assert gpu_share.trim() == 0
    """
    done = run(gpu, code, {LIMIT: "50%", "GPU_SHARE_GUARD": "off"})
    assert (gpu.peak(0), gpu.peak(1)) == (3580, 1532)
    assert "tensorflow cannot give cached memory back" in done.stderr


def test_the_programs_own_limit_counts_where_it_is_lower_on_the_gpus_that_it_keeps(simulate):
    gpu = simulate(cards=[8192, 8192, 8192])
    code = """
        cards = tf.config.list_physical_devices("GPU")
        tf.config.set_visible_devices(cards[1:], "GPU")
        for card, limit in zip(cards[1:], (6000, 520)):
            tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(limit)])
        print(fill(0)[0], fill(1)[0])
    """
    assert run(gpu, code, {**ADAPTER_ALONE, "GPU_SHARE_ALLOW_GROWTH": "false"}).stdout == "1216 512\n"
    assert gpu.peak(0) == 0
    pieces = [*gpu.events("cuMemCreate"), *gpu.events("cuMemAlloc_v2")]
    assert max(event.size for event in pieces) == 1232 << 20


@pytest.mark.parametrize(
    "first",
    [
        "tf.compat.v1.Session(config=config(per_process_gpu_memory_fraction=7.7))",
        "tf.test.gpu_device_name()",
        "tf.distribute.Server.create_local_server(config=config(), start=False)",
    ],
)
def test_whoever_creates_the_device_first_creates_it_capped(simulate, first):
    gpu = simulate()
    code = f"""
        kept = {first}
        blocks = [take(32) for _ in range(37)]
        assert entry().state == "enforced"
        print(tf.config.experimental.get_memory_info("GPU:0")["current"] >> 20)
    """
    # Without growth an allocator takes its whole limit at once, which shows the limit without waiting for a refusal.
    run(gpu, code, {**ADAPTER_ALONE, "GPU_SHARE_ALLOW_GROWTH": "false"})
    assert gpu.peak() == 1532
    assert not gpu.events("cuMemAllocManaged")


@both_ways
def test_a_session_may_pick_another_gpu_and_a_lower_fraction(simulate):
    gpu = simulate(cards=[8192, 8192])
    code = """
        own = config(visible_device_list="1", per_process_gpu_memory_fraction=0.0625)
        with tf.Graph().as_default(), tf.compat.v1.Session(config=own) as session, tf.device("GPU:0"):
            shape = tf.compat.v1.placeholder(tf.int32, [1])
            block = tf.raw_ops.Empty(shape=shape, dtype=tf.float32)
            session.run(block.op, {shape: [500 << 18]})
            try:
                session.run(block.op, {shape: [600 << 18]})
            except tf.errors.ResourceExhaustedError:
                print("refused")
    """
    assert run(gpu, code, ADAPTER_ALONE).stdout == "refused\n"
    assert (gpu.peak(0), gpu.peak(1)) == (0, 812)


def test_without_a_cap_it_grows_and_a_cap_after_the_first_operation_is_reported(simulate):
    gpu = simulate()
    code = """
        gpu_share.apply()
        take(64)
        gpu_share.apply(memory_limit="2GiB", strict=False)
        print(entry().state)
    """
    done = run(gpu, code)
    assert done.stdout == "not enforced\n"
    assert "NotEnforcedWarning" in done.stderr
    assert gpu.peak() < 512


@both_ways
def test_its_error_reaches_a_parent_process_and_blames_the_cap_only_for_the_gpu(simulate):
    code = """
        import pickle
        kept = take(256)
        assert entry().retained is None
        print((entry().allocator_limit >> 20) - 256)
        try:
            take(2048)
        except tf.errors.ResourceExhaustedError as error:
            print(pickle.loads(pickle.dumps(error)))
        on_the_host = tf.errors.ResourceExhaustedError(None, None, "OOM on /device:CPU:0 by allocator mklcpu")
        assert "gpu-share" not in str(on_the_host)
    """
    message = run(simulate(), code, {LIMIT: "2GiB"}).stdout
    assert message.count("gpu-share: your cap") == 1
    left = re.search(r"tensorflow has ([\d,]+) MiB left", message)[1].replace(",", "")
    assert int(left) == pytest.approx(int(message.split()[0]), abs=2)


def test_a_device_listing_before_apply_is_noticed(simulate):
    done = run(simulate(), "tf.test.gpu_device_name(); gpu_share.apply(memory_limit='2g')", check=False)
    assert "NotEnforcedError: the cap is not enforced for tensorflow on GPU 0: it had started" in done.stderr


def test_unified_memory_passes_the_card_and_stops_at_the_cap(simulate):
    gpu = simulate(cards=[2048])
    variables = {
        "GPU_SHARE_MEMORY_FRACTION": "2",
        "GPU_SHARE_UNIFIED_MEMORY": "true",
        "GPU_SHARE_GUARD": "off",
    }
    assert run(gpu, "print(fill()[0])", variables).stdout == "3264\n"
    assert gpu.events("cuMemAllocManaged")


@pytest.mark.parametrize("allocator", ["cuda_malloc_async", "cuda_malloc"])
def test_an_allocator_without_a_limit_is_held_by_the_guard_and_its_error_names_the_cap(simulate, allocator):
    gpu = simulate()
    done = run(gpu, "print(fill()[1], entry())", {LIMIT: "2GiB", "TF_GPU_ALLOCATOR": allocator})
    assert "gpu-share: your cap of 2,048 MiB" in done.stdout
    assert "enforced: by the guard alone" in done.stdout
    assert 1900 < gpu.peak() <= 2048


@pytest.mark.parametrize("guard", ["on", "off"])
def test_two_frameworks_share_one_budget(simulate, guard):
    gpu = simulate()
    code = """
    blocks = fill_torch()
    assert len(blocks) * 32 == (3776 if gpu_share.report().guard else 3264)  # TensorFlow takes none of it yet
    del blocks[32:]
    torch.cuda.empty_cache()
    kept = take(256)
    blocks += fill_torch()
    fill()
    print(entry().state, entry("torch").state)
    """
    done = run(gpu, BOTH + code, {LIMIT: "4GiB", "GPU_SHARE_GUARD": guard}, framework="both")
    assert done.stdout == "enforced enforced\n"
    assert 3500 < gpu.peak() <= 4096


def test_without_the_guard_a_second_framework_after_tensorflow_is_refused(simulate):
    done = run(simulate(), BOTH + "    take(256); fill_torch()", ADAPTER_ALONE, framework="both", check=False)
    assert re.search("NotEnforcedError: .* the allocators of tensorflow and torch share it", done.stderr)
