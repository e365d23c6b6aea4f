"""Every way to take device memory is counted and refused, however the program finds the call."""

import struct
from dataclasses import replace

import psutil
import pytest

from gpu_share import _page
from support.guard.client import (
    MIB,
    OUT,
    OUT_OF_MEMORY,
    ROUTES,
    WAYS,
    Refused,
    default_pool,
    graph,
    placement,
    plain,
)

ROOM = 22  # blocks of 32 MiB beside a context of 300 under 1 GiB


@pytest.mark.parametrize("nvml", ["works", "foreign"])
@pytest.mark.parametrize("way", WAYS)
def test_each_route_is_refused_at_the_cap_and_its_memory_is_usable_again(simulate, guarded, way, nvml):
    gpu = simulate(nvml=nvml)
    client = guarded(gpu, "1GiB", way=way, overhead=300).start()
    for route in ROUTES:
        releases = client.fill(route)
        assert (route.__name__, len(releases)) == (route.__name__, ROOM)
        for release in releases:
            release()
    assert len(client.fill()) == ROOM
    assert gpu.peak() == 300 + ROOM * 32
    assert client.finish() == ""


def test_the_routes_share_one_cap(simulate, guarded):
    client = guarded(simulate(), "1GiB").start()
    for route in ROUTES:
        route(client, 32)
    assert len(client.fill()) == ROOM - len(ROUTES)


def test_the_cap_can_be_used_to_the_last_page(simulate, guarded):
    gpu = simulate()
    client = guarded(gpu, "1GiB").start()
    assert client.result("cuMemAlloc_v2", OUT, 724 * MIB + 1) == OUT_OF_MEMORY
    client.allocate(724)
    assert client.result("cuMemAlloc_v2", OUT, 1) == OUT_OF_MEMORY
    assert gpu.peak() == 1024


def test_sizes_that_overflow_are_refused(simulate, guarded):
    client, huge = guarded(simulate(), "1GiB").start(), 2**64 - 1
    for call in [
        ("cuMemAlloc_v2", OUT, huge),
        ("cuMemAllocAsync", OUT, huge, 0),
        ("cuMemAllocPitch_v2", OUT, OUT, 2**33, 2**33, 4),
        ("cuMemCreate", OUT, huge, placement(), 0),
        ("cuMipmappedArrayCreate", OUT, struct.pack("3Q4I", huge, huge, huge, 0x20, 4, 0, 0), 2**32 - 1),
    ]:
        assert client.result(*call) == OUT_OF_MEMORY


def test_the_drivers_own_errors_come_through(simulate, guarded):
    client = guarded(simulate(), "1GiB")
    assert client.result("cuMemAlloc_v2", OUT, MIB) == 3  # not initialised
    client.call("cuInit", 0)
    assert client.result("cuMemAlloc_v2", OUT, MIB) == 201  # no context
    assert client.result("cuDevicePrimaryCtxRetain", OUT, 99) == 101  # no such device
    client.start()
    assert client.result("cuMemAlloc_v2", OUT, 0) == client.result("cuMemFree_v2", 12345) == 1


def test_a_call_of_another_version_is_not_given_our_hook(simulate, guarded):
    client = guarded(simulate(), "1GiB").start()
    assert client.result("cuMemAlloc@2000@0", OUT, 2**31) == 201
    assert client.result("cuMemAlloc@3020@0", OUT, 2**31) == OUT_OF_MEMORY


def test_a_per_thread_call_reaches_the_drivers_per_thread_call(simulate, guarded):
    gpu = simulate()
    client = guarded(gpu, "1GiB", way="cuGetProcAddress").start()
    default_pool(client, 2)
    default_pool(client, 4, "_ptsz")
    calls = [(event.call, event.size // MIB) for event in gpu.events() if "Async" in event.call]
    assert calls == [("cuMemAllocAsync", 2), ("cuMemAllocAsync_ptsz", 4)]


def test_host_memory_and_sparse_arrays_are_not_counted(simulate, guarded):
    client = guarded(simulate(), "1GiB").start()
    client.call("cuMemCreate", OUT, 2048 * MIB, placement(location=2), 0)
    pool = client.call("cuMemPoolCreate", OUT, placement(location=2))
    client.call("cuMemAllocFromPoolAsync", OUT, 2048 * MIB, pool, 0)
    client.call("cuArray3DCreate_v2", OUT, struct.pack("3Q4I", 2**16, 2**16, 0, 0x20, 1, 0x40, 0))
    assert len(client.fill()) == ROOM


@pytest.mark.parametrize("nvml", ["works", "missing"])
def test_a_handle_counts_until_it_is_released_and_unmapped(simulate, guarded, nvml):
    client, size = guarded(simulate(nvml=nvml), "1GiB", overhead=300).start(), 200 * MIB
    address = client.call("cuMemAddressReserve", OUT, 2 * size, 0, 0, 0)
    for offset in (0, size):
        handle = client.call("cuMemCreate", OUT, size, placement(), 0)
        client.call("cuMemMap", address + offset, size, 0, handle, 0)
        client.call("cuMemRelease", handle)
    assert client.memory_info()[0] == 324
    retained = client.call("cuMemRetainAllocationHandle", OUT, address)
    client.call("cuMemUnmap", address, 2 * size)
    assert client.memory_info()[0] == 524
    client.call("cuMemRelease", retained)
    assert client.memory_info()[0] == 724


@pytest.mark.parametrize("way", ["linked", "cuGetProcAddress"])
def test_a_graph_is_refused_however_it_is_instantiated_and_uploaded(simulate, guarded, way):
    gpu = simulate()
    client = guarded(gpu, "1GiB", way=way).start()
    large, parent = client.graph(400, 400), client.graph()
    client.call("cuGraphAddChildGraphNode", OUT, parent, 0, 0, large)
    executables = [client.executable(parent)]
    for symbol in ("cuGraphInstantiate", "cuGraphInstantiate_v2"):
        executables.append(client.call(symbol, OUT, large, 0, 0, 0))
    for symbol in ("cuGraphExecUpdate", "cuGraphExecUpdate_v2"):
        executables.append(client.executable(client.graph(2)))
        client.call(symbol, executables[-1], large, OUT, OUT)
    for symbol in ("cuGraphInstantiateWithParams", "cuGraphInstantiateWithParams_ptsz"):
        executables.append(client.call(symbol, OUT, large, bytes(32)))
        assert client.result(symbol, OUT, large, struct.pack("4Q", 2, 0, 0, 0)) == OUT_OF_MEMORY
    for executable in executables:
        for symbol in ("cuGraphLaunch", "cuGraphUpload", "cuGraphUpload_ptsz"):
            assert client.result(symbol, executable, 0) == OUT_OF_MEMORY
    assert gpu.peak() == 300


def test_a_graph_that_reuses_its_memory_needs_it_once_and_again_after_a_trim(simulate, guarded):
    gpu = simulate()
    client = guarded(gpu, "1GiB").start()
    executable = client.executable(client.graph(*[512] * 10, freed=True))
    for _ in range(3):
        client.call("cuGraphLaunch", executable, 0)
    release = plain(client, 512)
    assert client.result("cuGraphLaunch", executable, 0) == OUT_OF_MEMORY
    release()
    client.call("cuGraphLaunch", executable, 0)
    assert gpu.peak() == 812


def test_a_captured_allocation_is_refused_at_the_launch_and_the_capture_is_intact(simulate, guarded):
    client = guarded(simulate(), "1GiB").start()
    default_pool(client, 64)()
    stream = client.call("cuStreamCreate", OUT, 0)
    client.call("cuStreamBeginCapture_v2", stream, 0)
    for size in (2, 2048):
        client.call("cuMemAllocAsync", OUT, size * MIB, stream)
    client.memory_info()
    captured = client.call("cuStreamEndCapture", stream, OUT)
    assert client.result("cuGraphLaunch", client.executable(captured), stream) == OUT_OF_MEMORY


@pytest.mark.parametrize("route", [plain, default_pool, graph])
def test_each_refusal_and_the_peak_are_on_the_jobs_page(simulate, guarded, job, route):
    gpu = simulate()
    env = job(gpu, "1GiB")
    client, [page] = guarded(gpu, env=env).start(), _page.around(env)
    route(client, 32)
    assert page.refusals == 0
    for size in (1024, 2048):
        with pytest.raises(Refused):
            route(client, size)
    [member] = page.members()
    assert (page.refusals, member.refusals, member.pid) == (2, 2, client.process.pid)
    assert (member.is_on(gpu.uuid()), member.peak, member.cap) == (True, 332 * MIB, 1024 * MIB)


@pytest.mark.parametrize(("strict", "result"), [(False, 0), (None, 800), (True, 800)])
def test_a_newer_version_of_a_hooked_call_is_refused_unless_strict_is_false(
    simulate, guarded, strict, result
):
    client = guarded(simulate(), "1GiB", env={"SIMULATED_NEWER_DRIVER": "1"}, way="cuGetProcAddress").start()
    [page] = _page.around(psutil.Process(client.process.pid).environ())
    page.change(replace(page.limits, strict=strict))
    assert [client.result("cuMemAlloc_v2", OUT, MIB) for _ in range(2)] == [result] * 2
    assert client.finish().count("the driver's cuMemAlloc is newer than this guard") == 1


def test_a_newer_version_of_a_call_that_takes_no_memory_is_passed_on(simulate, guarded):
    client = guarded(simulate(), "1GiB", env={"SIMULATED_NEWER_DRIVER": "1"}, way="cuGetProcAddress").start()
    assert (client.result("cuEventSynchronize", 0), client.finish()) == (0, "")


def test_a_graph_on_two_cards_is_held_to_each_cards_cap(simulate, guarded):
    gpu = simulate([8192, 8192])
    client = guarded(gpu, "0=2GiB,1=1GiB").start(0)
    both = [placement(0), placement(1)]
    large, fitting = (client.executable(client.graph(1024, size, placements=both)) for size in (2048, 512))
    assert client.result("cuGraphLaunch", large, 0) == OUT_OF_MEMORY
    assert client.memory_info()[0] == 2048 - 300
    assert client.result("cuGraphLaunch", fitting, 0) == 0
    assert (gpu.used(0), gpu.used(1), client.memory_info()[0]) == (1324, 512, 724)


def test_threads_that_retain_and_release_one_handle_lose_no_count(simulate, guarded):
    client = guarded(simulate(nvml="missing"), "1GiB", overhead=300).start()
    made = client.call("cuMemCreate", OUT, 512 * MIB, placement(), 0)
    address = client.call("cuMemAddressReserve", OUT, 512 * MIB, 0, 0, 0)
    client.call("cuMemMap", address, 512 * MIB, 0, made, 0)
    client.call("cuMemRelease", made)
    assert client.result("retainers", address) == 0
    assert client.memory_info()[0] == 212
    client.call("cuMemUnmap", address, 512 * MIB)
    assert client.memory_info()[0] == 724
