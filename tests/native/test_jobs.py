"""One limit over many processes, under threads, forks and kills.

A killed member's part may come free a moment late. Whoever is reading its files in /proc keeps its lock alive.
"""

import os
import random
import struct
import time

import pytest

from gpu_share._page.layout import HEADER, SLOT
from support.guard.client import OUT, OUT_OF_MEMORY, Refused, default_pool, plain
from support.ledger.site import eventually


@pytest.mark.parametrize("nvml", ["works", "foreign"])
def test_members_share_the_limit_and_a_killed_one_gives_its_part_back(simulate, guarded, job, nvml):
    gpu = simulate(nvml=nvml)
    env = job(gpu, "2GiB")
    first, second = (guarded(gpu, env=env, overhead=300).start() for _ in range(2))
    first.allocate(800)
    assert 10 <= len(second.fill()) <= 20
    assert gpu.peak() <= 2048
    first.process.kill()
    first.process.wait()
    eventually(lambda: second.memory_info()[0] > 1000, 10)
    second.fill()
    assert gpu.used() == 2028


def test_a_member_is_shown_the_jobs_limit_and_what_is_left_of_it(simulate, guarded, job):
    gpu = simulate()
    env = job(gpu, "25%")
    first, second = (guarded(gpu, env=env, overhead=0).start() for _ in range(2))
    release = plain(first, 1000)
    assert second.memory_info() == (448, 2048)
    release()
    assert second.memory_info() == (1448, 2048)
    first.finish()
    assert second.memory_info() == (1748, 2048)


def test_a_full_job_refuses_a_new_members_context_before_it_is_made(simulate, guarded, job):
    gpu = simulate()
    env = job(gpu, "1GiB")
    guarded(gpu, env=env).start().fill()
    with pytest.raises(Refused):
        guarded(gpu, env=env).start()
    assert gpu.peak() <= 1024


@pytest.mark.parametrize("wait", ["cuStreamSynchronize", "cuStreamSynchronize_ptsz", "cuCtxSynchronize_v2"])
def test_what_an_idle_members_pool_gave_back_is_free_for_the_others(simulate, guarded, job, wait):
    gpu = simulate()
    env = job(gpu, "2GiB")
    first, second = (guarded(gpu, env=env, overhead=0).start() for _ in range(2))
    default_pool(first, 1024)()
    assert second.memory_info()[0] == 424
    first.call(wait, 0)
    assert second.memory_info()[0] == 1448


def test_cards_are_matched_by_uuid_and_jobs_are_kept_apart(simulate, guarded, job):
    gpu = simulate(cards=[8192, 8192])
    env = job(gpu, "2GiB")
    guarded(gpu, env=env, overhead=0).start(1).allocate(1000)
    member = guarded(gpu, env={**env, "CUDA_VISIBLE_DEVICES": "1,0"}, overhead=0)
    assert [member.start(device).memory_info()[0] for device in (0, 1)] == [448, 1748]
    assert guarded(gpu, env=job(gpu, "2GiB")).start(1).memory_info()[0] == 1748
    assert guarded(gpu, env=env, overhead=0).start(1).memory_info()[0] == 148


def test_the_process_limit_and_both_limits_of_nested_jobs_hold(simulate, guarded, job):
    gpu = simulate()
    outer = job(gpu, "3GiB")
    inner = job(gpu, "2GiB", inside=outer)
    assert job(gpu, "2GiB", inside=inner) == inner
    assert guarded(gpu, "1GiB", env=inner, overhead=0).start().memory_info() == (724, 1024)
    member = guarded(gpu, env=inner, overhead=0).start()
    assert member.memory_info() == (1448, 2048)
    guarded(gpu, env=outer, overhead=0).start().allocate(1700)
    assert member.memory_info() == (472, 2048)


def test_a_forked_child_does_not_keep_its_dead_parents_part(simulate, guarded, job):
    gpu = simulate(nvml="missing")
    env = job(gpu, "2GiB")
    parent, other = (guarded(gpu, env=env, overhead=300).start() for _ in range(2))
    parent.allocate(1000)
    child = parent.result("fork")
    parent.process.kill()
    parent.process.wait()
    eventually(lambda: other.memory_info()[0] == 1748, 10)
    assert os.path.exists(f"/proc/{child}")


def test_a_child_forked_before_cuda_starts_is_a_member_of_its_own(simulate):
    gpu = simulate()
    gpu.python("""
        import os
        from gpu_share_adapters import guard
        from support.guard import by_limits
        from rig import cuda
        by_limits.start_job("2GiB", os.environ)
        by_limits.load(overhead=0)
        filled, done = os.pipe(), os.pipe()
        if not os.fork():
            os.close(done[1])
            cuda.start(); cuda.allocate(1000)
            os.write(filled[1], b".")
            os._exit(len(os.read(done[0], 1)))
        os.close(filled[1])
        os.read(filled[0], 1)
        cuda.start()
        assert cuda.fill() == 448
        state = guard.state(0)
        assert (state.used >> 20, state.job_used >> 20, state.job_limit >> 20) == (748, 2048, 2048), state
    """)
    assert gpu.peak() == 2048


@pytest.mark.parametrize("nvml", ["works", "missing"])
def test_threads_and_forks_neither_pass_the_cap_nor_lose_count(simulate, guarded, nvml):
    gpu = simulate(nvml=nvml)
    client = guarded(gpu, "1GiB", overhead=310).start()
    assert client.result("threads", 400, 10) == 0
    assert len(client.fill()) == 22
    assert gpu.peak() <= 1024


def test_racing_members_killed_at_any_moment_never_pass_the_limit_or_block_it(simulate, guarded, job):
    gpu, moments = simulate(), random.Random(1)
    env = job(gpu, "3GiB")
    survivor = guarded(gpu, env=env, overhead=0).start()
    for _ in range(3):
        victims = [guarded(gpu, env=env, overhead=0).start() for _ in range(3)]
        for victim in victims:
            victim.send("threads", 10**9, 0)
        assert survivor.result("threads", 40, 0) == 0
        for victim in victims:
            time.sleep(moments.random() / 50)
            assert victim.process.poll() is None
            victim.process.kill()
            victim.process.wait()
        survivor.call("cuCtxSynchronize")
        eventually(lambda: survivor.memory_info()[0] == 3072 - 300, 10)
    assert 2900 < gpu.peak() <= 3072


def test_a_new_member_leaves_the_slot_of_a_dying_one_alone(simulate, guarded, job):
    """A process without a lock whose memory NVML still shows: as between the two steps of its end."""
    gpu = simulate()
    env = job(gpu, "2GiB")
    dying = guarded(gpu).start()
    dying.allocate(1000)
    slot = SLOT.view("held", "card", "pid").pack(
        1300 << 20, bytes.fromhex(gpu.uuid()[4:].replace("-", "")), dying.process.pid
    )
    with open(f"{env['_GPU_SHARE_JOB']}/members", "r+b") as members:
        members.seek(HEADER.offsets["slots_in_use"])
        members.write(struct.pack("=I", 1))
        members.seek(HEADER.size)
        members.write(slot)
    assert guarded(gpu, env=env, overhead=0).start().memory_info()[0] == 448


@pytest.mark.parametrize(("context", "room", "result"), [(300, 348, 0), (700, 548, OUT_OF_MEMORY)])
def test_a_new_member_needs_room_for_the_context_that_a_sibling_has_measured(
    simulate, guarded, job, context, room, result
):
    gpu = simulate(context=context)
    env = job(gpu, "2GiB")
    guarded(gpu, env=env).start().allocate(2048 - context - room)
    late = guarded(gpu, env=env)
    late.call("cuInit", 0)
    assert late.result("cuDevicePrimaryCtxRetain", OUT, 0) == result
    assert gpu.peak() <= 2048
