"""The allocators get the cap less what the process really uses, and every figure of free memory agrees."""

import pytest

from gpu_share._sizes import MIB
from gpu_share_adapters import _hints
from rig import Card
from rig.pythons import both_ways
from support.whole_cap.programs import run

SMALL_CARD = Card(4096, multiprocessors=40, capability=(7, 5))
TAKE_WHAT_IS_FREE = """
    product()
    free, available = views()
    kept = take(free // 2 * 2)
    say(free=free, available=available, error=refusal(lambda: take(64)), after=views())
"""


@pytest.mark.parametrize(
    ("framework", "card", "context"), [("torch", SMALL_CARD, 120), ("torch", 8192, 700), ("cupy", 8192, 700)]
)
def test_a_framework_that_gives_back_gets_every_byte_that_cuda_calls_free(simulate, framework, card, context):
    gpu = simulate([card], context=context, module=40)
    said = run(gpu, framework, TAKE_WHAT_IS_FREE, cap=2048)
    assert 2048 - context - 120 <= said["free"] <= said["available"] <= said["free"] + 20
    assert "your cap of 2,048 MiB" in said["error"]
    assert said["after"][0] <= 20  # the refusal has emptied the cache
    assert gpu.peak() == 2048


@pytest.mark.parametrize(
    ("framework", "reserve", "card", "context"),
    [("tensorflow", _hints.TENSORFLOW_RESERVE, SMALL_CARD, 120), ("jax", _hints.JAX_RESERVE, 8192, 700)],
    ids=["tensorflow", "jax"],
)
def test_a_final_limit_leaves_only_the_real_context_and_a_reserve_for_libraries(
    simulate, framework, reserve, card, context
):
    gpu, share = simulate([card], context=context, module=32), 320
    code = """
        take(1)
        before = views()
        kept = fill()
        say(before=before, data=16 * len(kept), after=views())
        kept.pop()
        say(late=refusal(product))
    """
    said = run(gpu, framework, code, cap=(cap := context + reserve.least // MIB + share))
    assert share - 48 <= said["data"] <= share
    assert said["before"] == pytest.approx([share, share], abs=4)
    assert said["after"][0] <= said["after"][1] <= share - said["data"]
    assert said["late"] is None
    assert gpu.peak() <= cap


def test_an_overhead_that_the_operator_sets_stands(simulate):
    gpu = simulate()
    code = """
        take(2)
        torch.cuda.empty_cache()
        say(views=views(), data=16 * len(fill()))
    """
    said = run(gpu, "torch", code, cap=2048, GPU_SHARE_OVERHEAD="1024MiB")
    assert (said["views"], said["data"]) == ([1024, 1024], 1024)


@pytest.mark.parametrize(("nvml", "guard"), [("foreign", "on"), ("works", "off")])
def test_without_a_measurement_the_estimate_allows_for_libraries(simulate, nvml, guard):
    gpu = simulate(nvml=nvml, module=160)
    code = """
        kept = fill()
        say(data=16 * len(kept), available=gpu_share.available() // MIB)
        kept.pop(), kept.pop(), kept.pop()
        product()
    """
    said = run(gpu, "torch", code, cap=2048, GPU_SHARE_GUARD=guard)
    assert 2048 - 816 <= said["data"] <= 2048 - 700
    assert said["available"] < 16
    assert gpu.peak() <= 2048


@both_ways
def test_a_hard_coded_fraction_is_of_the_real_card_and_the_lower_holds(simulate):
    gpu = simulate([12288])
    code = """
        def fits(fraction, size):
            torch.cuda.set_per_process_memory_fraction(fraction)
            torch.cuda.empty_cache()
            return refusal(lambda: take(size)) is None
        say(lower=[fits(0.3, 2000), fits(0.3, 3680), fits(0.3, 3700)], higher=[fits(0.9, 3796), fits(0.9, 3800)])
    """
    said = run(gpu, "torch", code, cap=4096)
    assert (said["lower"], said["higher"]) == ([True, True, False], [True, False])
    assert gpu.peak() == 4096


def test_a_fraction_that_is_read_and_set_again_stays_the_same(simulate):
    code = """
        torch.cuda.set_per_process_memory_fraction(0.1)
        read = getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 0.1)  # 2.2 has none
        torch.cuda.set_per_process_memory_fraction(read())
        say(fits=[refusal(lambda: take(size)) is None for size in (1200, 1300)])
    """
    assert run(simulate([12288]), "torch", code, cap=4096)["fits"] == [True, False]


@pytest.mark.parametrize(
    ("framework", "before", "variables"),
    [
        ("tensorflow", "context.context()._config.gpu_options.per_process_gpu_memory_fraction = 0.03125", {}),
        ("jax", "", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.03125"}),
        ("cupy", "", {"CUPY_GPU_MEMORY_LIMIT": "3.125%"}),
    ],
)
def test_each_frameworks_own_fraction_is_of_the_real_card(simulate, framework, before, variables):
    said = run(simulate(), framework, f"{before}\nsay(data=16 * len(fill()))", cap=2048, **variables)
    assert 224 <= said["data"] <= 256


@pytest.mark.parametrize("cap", [2048, 8192])
def test_accelerate_places_as_many_layers_as_on_a_card_of_that_size(simulate, cap):
    code = """
        import accelerate
        with accelerate.init_empty_weights():
            model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, bias=False) for _ in range(200)])
        room = {**accelerate.utils.get_max_memory(), "cpu": 1 << 40}
        places = accelerate.infer_auto_device_map(model, room)
        kept = [model[int(name)].to_empty(device=0) for name, place in places.items() if place == 0]
        say(layers=len(kept))
    """
    gpu = simulate([16384])
    assert (
        run(gpu, "torch", code, cap=cap)["layers"] == (cap - 300 - 2) // 64 - 1
    )  # it keeps room for one more
    assert gpu.peak() <= cap


def test_two_frameworks_that_give_back_each_get_all_that_the_other_does_not_use(simulate):
    gpu = simulate()
    code = """
        first = take_torch(400)
        say(views=views(), beside=16 * len(fill()))
        del first
        say(alone=16 * len(fill()), back=refusal(lambda: take_torch(1700)), after=views()[1])
    """
    said = run(gpu, "torch cupy", code, cap=2048)
    assert said["views"] == [1348, 1348]
    assert (said["beside"], said["alone"], said["back"], said["after"]) == (1344, 1744, None, 1748)
    assert gpu.peak() <= 2048


def test_without_nvmls_figure_a_framework_still_gets_what_another_has_freed(simulate):
    code = """
        from support.ledger.site import eventually
        first = take_torch(1024)
        beside = 16 * len(fill())
        del first
        gpu_share.trim()
        say(beside=beside, alone=eventually(lambda: refusal(lambda: take(1024)) is None, 20))
    """
    gpu = simulate(nvml="foreign")
    said = run(gpu, "torch cupy", code, cap=2048)
    assert (said["beside"] < 320, said["alone"]) == (True, True)
    assert gpu.peak() <= 2048


def test_pytorch_gets_what_tensorflow_has_not_taken_and_gives_its_cache_back(simulate):
    gpu = simulate()
    code = """
        take_torch(1700)
        kept = take(1024)
        say(views=views(), torch=refusal(lambda: take_torch(700)))
    """
    said = run(gpu, "torch tensorflow", code, cap=2048, runtime="both")
    assert said["views"] == pytest.approx([724, 724], abs=4)
    assert said["torch"] is None
    assert gpu.peak() <= 2048


def test_a_member_gets_all_that_its_siblings_leave_of_the_job(simulate):
    gpu = simulate()
    code = """
        import subprocess
        from rig import Worker, build
        sibling = Worker(subprocess.Popen(build.program("worker"), stdin=-1, stdout=-1, text=True))
        sibling.ask("keep 422")
        kept = take(512)
        say(views=views(), data=16 * len(fill()), error=refusal(lambda: take(600)))
        sibling.process.communicate()
        say(alone=refusal(lambda: take(1236)))
    """
    said = run(gpu, "torch", code, cap=2048, GPU_SHARE_JOB_LIMIT="2GiB")
    assert (said["views"], said["data"], said["alone"]) == ([512, 512], 512, None)
    assert "your cap of 2,048 MiB for the whole job" in said["error"]
    assert gpu.peak() == 2048


def test_a_lean_context_gives_its_stacks_to_the_framework(simulate):
    gpu = simulate()
    code = "say(data=16 * len(fill()))"
    assert run(gpu, "torch", code, cap=1024, GPU_SHARE_LEAN_CONTEXT="true")["data"] == 928
    assert gpu.peak() <= 1024


def test_tensorflows_reserve_grows_with_the_cap_until_all_its_libraries_fit():
    reserves = [_hints.TENSORFLOW_RESERVE.out_of(room * MIB) // MIB for room in (634, 1530, 2554, 80_000)]
    assert reserves == [192, 218, 352, 352]
