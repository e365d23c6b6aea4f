"""The real CUDA build of PyTorch on the simulated driver. Without the guard, 816 MiB are held back."""

import textwrap

import pytest

from rig import Card
from rig.pythons import both_ways

LIMIT = "GPU_SHARE_MEMORY_LIMIT"
ADAPTER_ALONE = {LIMIT: "2GiB", "GPU_SHARE_GUARD": "off"}
LENIENT = {**ADAPTER_ALONE, "GPU_SHARE_STRICT": "false"}
ALLOCATORS = ["max_split_size_mb:512", "expandable_segments:True", "backend:cudaMallocAsync"]
HELPERS = """
import os, time, torch, gpu_share

def take(mib, device=0):
    return torch.empty(mib << 20, dtype=torch.uint8, device=f"cuda:{device}")

def fill(device=0):
    blocks = []
    try:
        while True:
            blocks.append(take(32, device))
    except torch.cuda.OutOfMemoryError as error:
        return 32 * len(blocks), str(error)

def entry(device=0):
    return next(e for e in gpu_share.report() if (e.framework, e.device) == ("torch", device))

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


def run(gpu, code, env=None, **options):
    return gpu.python(HELPERS + textwrap.dedent(code), env=env, framework="torch", **options)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_the_variable_alone_caps_each_allocator_and_touches_no_unused_gpu(simulate, allocator):
    gpu = simulate(cards=[8192, 4096])
    code = f"""
        torch.cuda.set_device(1)
        got, message = fill(1)
        assert 1150 <= got <= 1232, got
        assert "your cap of 2,048 MiB on GPU 1" in message, message
        assert entry(1).state == "enforced"
        assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == {allocator!r}
    """
    done = run(gpu, code, {**ADAPTER_ALONE, "PYTORCH_CUDA_ALLOC_CONF": allocator})
    assert done.stdout == ""
    assert "memory on GPU 1 is capped at 2,048 MiB" in done.stderr
    assert 1450 < gpu.peak(1) <= 2048
    assert gpu.peak(0) == 0


@both_ways
def test_unequal_cards_are_each_capped_and_a_program_may_lower_its_cap_but_not_raise_it(simulate):
    gpu = simulate(cards=[8192, 4096])
    code = """
        assert torch.cuda.get_device_properties(0).total_memory == 4 << 30  # the guard shows the cap
        assert (fill(0)[0], fill(1)[0]) == (3776, 1728)  # all that the context of 300 MiB leaves
        torch.cuda.set_per_process_memory_fraction(0.125, 0)  # of the real card
        assert fill()[0] == 1024
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
        assert fill()[0] == 3776
        kept = take(1024)
        assert gpu_share.available() == (3796 - 1024) << 20
        assert (entry().overhead, entry().overhead_measured) == (300 << 20, True)
    """
    run(gpu, code, {LIMIT: "50%"})
    assert (gpu.peak(0), gpu.peak(1)) == (4076, 2028)


def test_a_late_cap_releases_the_cache_and_reports_what_it_cannot_take_back(simulate):
    code = """
        import pytest
        take(3000)
        gpu_share.apply(memory_limit="2GiB")
        assert torch.cuda.memory_reserved() == 0
        assert entry().state == "enforced" and not gpu_share.report().guard
        gpu_share.apply(memory_limit="6GiB")
        kept = take(3000)
        with pytest.warns(gpu_share.NotEnforcedWarning, match="already holds 3,300 MiB"):
            gpu_share.apply(memory_limit="2GiB", strict=False)
        assert entry().state == "not enforced"
        with pytest.raises(gpu_share.NotEnforcedError, match="GPU_SHARE_STRICT"):
            gpu_share.apply(strict=True)
        del kept
        torch.cuda.empty_cache()
        print(entry().state)
    """
    assert run(simulate(), code).stdout == "enforced\n"


@both_ways
def test_a_full_card_is_told_from_the_cap_also_in_workers_forked_after_the_import(simulate):
    gpu = simulate(cards=[Card(8192, others=7400)])
    code = """
        import multiprocessing
        def work(_):
            return [take(32) for _ in range(100)]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                pool.map(work, [0])
            except torch.cuda.OutOfMemoryError as error:
                print(error)
    """
    message = run(gpu, code, {LIMIT: "2GiB"}).stdout
    assert message.count("gpu-share: the card is full") == 1


def test_an_overhead_that_proves_larger_than_the_estimate_is_taken_from_the_allocator(simulate):
    gpu = simulate(context=1200)
    code = """
        from gpu_share._api.activation import runtime
        def share():  # the report shows the new figure a moment before the allocator is given it
            with runtime.budget.lock:
                return runtime.budget.devices[0].allocators[0].share.size
        take(1)
        until(lambda: share() < 1000 << 20)
        fill()
    """
    run(gpu, code, ADAPTER_ALONE)
    assert 1900 < gpu.peak() <= 2048


def test_a_job_limit_without_the_guard_an_absurd_request_and_a_worker_forked_after_the_start(simulate):
    code = """
        kept = take(256)
        assert entry().state == "not enforced" and "its job needs the guard" in entry().reason
        try:
            take(1 << 32)
        except torch.cuda.OutOfMemoryError as error:
            print("your cap" in str(error), flush=True)
        if not os.fork():
            gpu_share.apply()
            print(entry().state, gpu_share.available() >> 20, gpu_share.trim(), flush=True)
            os._exit(0)
        os.wait()
    """
    done = run(simulate(), code, {"GPU_SHARE_JOB_LIMIT": "2GiB", "GPU_SHARE_GUARD": "off"})
    assert done.stdout.split() == ["True", "waiting", "1232", "0"]


def test_an_error_points_to_the_programs_own_fraction_and_one_of_its_own_is_left_alone(simulate):
    code = """
        assert "sets itself" not in fill()[1]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.125)
        print(fill()[1])
        assert str(torch.cuda.OutOfMemoryError("too many pages")) == "too many pages"
    """
    assert "a lower limit that the program sets itself" in run(simulate(), code, {LIMIT: "2GiB"}).stdout


@both_ways
def test_without_nvml_the_cap_holds_and_use_is_unknown(simulate):
    gpu = simulate(nvml="missing")
    code = """
        import pytest
        torch.cuda.init()
        kept = take(1200)
        with pytest.raises(RuntimeError):  # PyTorch 2.2 itself needs NVML to word its usual error
            take(64)
        print(entry().state, entry().used)
    """
    assert run(gpu, code, {LIMIT: "25%", "GPU_SHARE_GUARD": "off"}).stdout == "enforced None\n"


@both_ways
def test_without_growth_the_share_is_taken_at_the_start(simulate):
    gpu = simulate()
    run(
        gpu,
        "take(1)\nassert torch.cuda.memory_reserved() >= 1200 << 20",
        {LIMIT: "2g", "GPU_SHARE_ALLOW_GROWTH": "0"},
    )
    assert 1500 <= gpu.peak() <= 2048


def test_unified_memory_passes_the_card_and_stops_at_the_cap(simulate):
    gpu = simulate(cards=[2048])
    done = run(gpu, "print(fill()[0])", {LIMIT: "200%", "GPU_SHARE_UNIFIED_MEMORY": "true"})
    assert done.stdout == "3776\n"
    assert gpu.events("cuMemAllocManaged")


def test_what_cannot_be_enforced_stops_every_attempt_to_start_under_strict(simulate):
    gpu = simulate(cards=[Card(4096, oversubscribes=False)])
    code = """
        import pytest
        gpu_share.apply(unified_memory=True, memory_limit="8GiB", guard="off", strict=True)
        with pytest.raises(gpu_share.OversubscriptionError, match="cannot page"):
            take(1)
        gpu_share.apply(memory_limit="2GiB")
        for attempt in range(2):
            with pytest.raises(gpu_share.NotEnforcedError, match="unified memory only from the guard"):
                take(1)
    """
    run(gpu, code)
    assert gpu.peak() <= 300  # before 2.10, setting the fraction makes the context


def test_a_gpu_that_the_limit_leaves_out_is_not_silently_uncapped(simulate):
    done = run(
        simulate(cards=[4096, 4096]),
        "take(1, 1)\nprint(entry(1).state)",
        {LIMIT: "0=2GiB", "GPU_SHARE_STRICT": "false"},
    )
    assert done.stdout == "not enforced\n"
    assert "GPU 1 has no cap" in done.stderr


@pytest.mark.parametrize("allocator", ["", "backend:cudaMallocAsync"])
def test_trim_and_scratch_give_memory_back_down_to_the_retention(simulate, allocator):
    code = """
        import contextlib
        used = lambda: entry().used >> 20
        model = take(128)
        base = used()
        take(2048)
        assert entry().retained >= 256 << 20
        torch.cuda.synchronize()
        before = used()
        assert gpu_share.trim() >> 20 == before - used()
        # The driver's pool counts live blocks towards what it keeps.
        assert used() == base + (128 if "Async" in torch.cuda.get_allocator_backend() else 256), used()
        with contextlib.suppress(KeyError), gpu_share.scratch(retain="2GiB"):
            take(1024)
            inside = used()
            with gpu_share.scratch():
                take(2048)
            assert used() <= inside + 32, (used(), inside)
            result = torch.tensor([7] * (2 << 20), dtype=torch.uint8).cuda()
            raise KeyError
        assert used() <= base + 256 + 64, used()
        print(result[-3:].cpu().tolist())
    """
    variables = {
        LIMIT: "6GiB",
        "GPU_SHARE_POOL_RETAIN": "256MiB",
        "PYTORCH_CUDA_ALLOC_CONF": allocator or None,
    }
    gpu = simulate()
    assert run(gpu, code, variables).stdout == "[7, 7, 7]\n"
    assert gpu.peak() > 2048


@pytest.mark.parametrize("guard", ["off", "on"])
def test_a_cap_never_changes_the_current_gpu(simulate, guard):
    code = """
        from rig import cuda
        cuda.start(1)  # another library's context, which lets the fraction be set as PyTorch starts
        cuda.call("cuCtxSetCurrent", None)
        assert torch.empty(1, device="cuda").device.index == 0
        for size in ("2GiB", "3GiB"):
            gpu_share.apply(memory_limit=size)
            assert torch.empty(1, device="cuda").device.index == 0
        assert 2200 <= fill(1)[0] <= 2772
    """
    gpu = simulate(cards=[8192, 8192, 8192])
    before = f"import gpu_share; gpu_share.apply(memory_limit='4GiB', guard={guard!r})\n"
    gpu.python(before + HELPERS + textwrap.dedent(code), framework="torch")
    assert gpu.peak(2) == 0


@pytest.mark.parametrize("allocator", ["", "backend:cudaMallocAsync"])
def test_the_first_tensor_on_one_of_several_gpus_is_held_or_reported(simulate, allocator):
    code = """
        import pytest
        torch.cuda.set_device(1)
        with pytest.raises(torch.cuda.OutOfMemoryError):
            take(3000, 1)
        with torch.cuda.device(2), pytest.raises(torch.cuda.OutOfMemoryError):
            take(3000, 2)
        try:
            take(3000, 0)
        except torch.cuda.OutOfMemoryError:
            pass
    """
    gpu = simulate(cards=[8192, 8192, 8192])
    done = run(gpu, code, {**LENIENT, "PYTORCH_CUDA_ALLOC_CONF": allocator or None})
    assert max(gpu.peak(1), gpu.peak(2)) <= 2048
    assert (gpu.peak(0) > 2048) == ("GPU 0: it took 3,0" in done.stderr), done.stderr


def test_a_lower_fraction_from_before_a_late_cap_is_kept_or_said_to_be_replaced(simulate):
    code = """
        torch.cuda.set_per_process_memory_fraction(0.0625)
        gpu_share.apply(memory_limit="2GiB")
        print(fill()[0])
    """
    done = run(simulate(), code)
    is_said = "the cap replaces any that the program has set" in done.stderr
    assert done.stdout == ("1216\n" if is_said else "512\n")


@pytest.mark.parametrize("value", ["0", "1"])
def test_it_is_reported_exactly_when_the_cache_is_switched_off(simulate, value):
    code = "kept = take(64)\nprint(entry().state, torch.cuda.memory_reserved() > 0)"
    done = run(simulate(), code, {**LENIENT, "PYTORCH_NO_CUDA_MEMORY_CACHING": value})
    assert done.stdout in ("enforced True\n", "not enforced False\n")
