"""A resting job moves to host RAM when another needs its room, and its next call brings it back."""

import os
import signal
import sys
import time

import pytest

from rig import CHECKPOINT_CALLS, Card, Checkpoints
from support.ledger.site import eventually
from support.sharing.console import Console
from support.sharing.floor import SOON, ends, hears


def park(site, worker):
    """Returns the job that has taken its room."""
    other = site.worker("4GiB")
    assert site.gpu.checkpointed() == {worker.pid}
    return other


@pytest.mark.parametrize("lookup", [False, True])
def test_the_longest_rested_is_parked_only_for_a_waiter_and_wakes_with_its_data(floor, lookup):
    site = floor()
    older = site.worker("2GiB", "park", keeps=700, lookup=lookup)
    older.ask("work 10 5")
    newer = site.worker("2GiB", "park", keeps=700)
    site.reaches(("resting", 1002), ("resting", 1002))
    assert site.gpu.checkpointed() == set()

    large = site.worker("3GiB", keeps=2700)
    assert site.gpu.checkpointed() == {older.pid}
    site.reaches(("parked", 0), ("resting", 1002), ("working", 3072))

    older.send("work 0 2")
    assert older.answer(0.3) is None
    ends(large)
    assert older.answer() == "ok 7"
    assert newer.ask("work 900 1") == 1
    assert site.gpu.peak() <= 4096
    assert not site.gpu.events("blocked")


def test_workers_that_all_wait_to_grow_are_parked_for_each_other(floor):
    site = floor()
    workers = [site.worker("3GiB", "park", keeps=600) for _ in range(3)]
    for turn in (1, 2):
        for worker in workers:
            worker.send("work 2000 1")
        assert [worker.answer() for worker in workers] == [f"ok {turn}"] * 3
    assert site.gpu.peak() <= 4096


def test_a_restore_waits_for_memory_that_is_held_outside_the_ledger(floor):
    site = floor()
    worker = site.worker("2GiB", "park", keeps=700)
    ends(park(site, worker))
    site.gpu.set_others(3500)

    worker.send("work 0 1")

    assert worker.answer(0.5) is None
    site.gpu.set_others(0)
    assert worker.answer() == "ok 1"


@pytest.mark.parametrize(
    ("machine", "requests", "variables", "reason"),
    [
        ({}, ["keep 2", "ipc"], {}, "it shares GPU memory"),
        ({}, ["managed 2"], {}, "it uses managed memory"),
        ({"driver": "535"}, [], {}, "no checkpoint calls; parking needs driver 575"),
        ({"driver": "570"}, [], {}, "a driver before 575 may fail to bring it back"),
        (
            {"checkpoints": Checkpoints(failing=["Checkpoint"])},
            [],
            {},
            "checkpoint calls fail on this machine",
        ),
        (
            {},
            ["keep 700"],
            {"GPU_SHARE_HOST_MEMORY_LIMIT": "800MiB"},
            "host memory limit of 800 MiB leaves only",
        ),
    ],
)
def test_a_job_that_could_not_come_back_says_so_once_and_rests(floor, machine, requests, variables, reason):
    site = floor(**machine)
    worker = site.worker("2GiB", "park", env=variables)
    for request in requests:
        worker.ask(request)
    waiter = site.queue("4GiB")

    said = hears(worker.process, reason)

    eventually(lambda: site.held()[0][0] == "resting")
    assert (waiter.poll(), site.gpu.checkpointed()) == (None, set())
    waiter.kill()
    assert worker.ask("work 100 1") == 1
    assert (said + ends(worker)[1]).count("is not parked") == 1


def test_a_mig_instance_is_not_parked(floor):
    site = floor([Card(8192, mig=[4096])])
    hears(site.worker("2GiB", "park").process, "a MIG instance cannot be checkpointed")


def test_calls_that_hang_are_found_by_a_probe_and_never_made_in_the_job(floor):
    site = floor(checkpoints=Checkpoints(hanging=CHECKPOINT_CALLS))
    worker = site.worker("2GiB", "park")
    site.queue("4GiB")

    hears(worker.process, "checkpoint calls hang on this machine")

    assert worker.ask("work 0 1") == 1


PROGRAM = """
import ctypes, os, sys
from rig import cuda
cuda.start()
print(os.getpid(), flush=True)
for line in sys.stdin:
    exec(line)
    print("done", flush=True)
"""


def python_worker(site, **variables):
    job = site.start(
        "--memory", "2GiB", "--idle", "park", "--", sys.executable, "-S", "-c", PROGRAM, env=SOON | variables
    )
    job.member = int(job.stdout.readline())
    return job


def does(job, code):
    print(code, file=job.stdin, flush=True)
    assert job.stdout.readline() == "done\n"


def test_a_forked_child_keeps_its_parent_from_being_parked_for_as_long_as_it_lives(floor):
    site = floor()
    job = python_worker(site)
    does(job, "r, w = os.pipe(); os.fork() or (os.close(w), os.read(r, 1), os._exit(0)); cuda.allocate(2)")
    waiter = site.queue("4GiB")
    hears(job, "that it forked after CUDA's start")

    does(job, "os.close(w)")

    assert waiter.stdout.readline()
    assert site.gpu.checkpointed() == {job.member}


REQUEST = "prepared = b'x' * (200 << 20); del prepared; cuda.synchronize()"


def test_a_job_whose_next_request_would_pass_its_ram_limit_while_parked_is_not_parked(floor):
    site = floor(context=200, checkpoints=Checkpoints(ram=1))
    job = python_worker(site, GPU_SHARE_HOST_MEMORY_LIMIT="380MiB")
    does(job, REQUEST)
    site.queue("4GiB")

    hears(job, "beside the most that it has needed")

    assert site.gpu.checkpointed() == set()


def test_an_earlier_copy_in_host_ram_does_not_count_as_the_jobs_own_need(floor):
    site = floor(context=200, checkpoints=Checkpoints(ram=1))
    job = python_worker(site, GPU_SHARE_HOST_MEMORY_LIMIT="380MiB")
    for _ in range(2):
        ends(site.worker("4GiB"))
        assert site.gpu.checkpointed() == {job.member}
        does(job, "cuda.synchronize()")


def test_a_parked_jobs_new_cap_is_what_the_ledger_shows_and_what_it_wakes_to(floor):
    site = floor()
    worker = site.worker("2GiB", "park", keeps=700)
    ends(park(site, worker))

    site.command("set", site.status()["jobs"][0]["id"], "--memory", "1536MiB")

    eventually(lambda: [*site.records()[0].cap.values()] == [1536 << 20])
    assert worker.ask("room") == 1536 - 1002


@pytest.mark.parametrize(
    "call",
    [
        "ctypes.CDLL('libgpu_share_behind.so').cuCtxSynchronize()",
        "n = ctypes.CDLL('libnvidia-ml.so.1'); h = ctypes.c_void_p(); "
        "n.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(h)); "
        "n.nvmlDeviceGetComputeRunningProcesses_v2(h, ctypes.byref(ctypes.c_uint(0)), None)",
    ],
    ids=["driver", "nvml"],
)
def test_a_call_that_passes_no_gate_wakes_the_process_too(floor, call):
    site = floor()
    job = python_worker(site)
    ends(site.worker("4GiB"))
    assert site.gpu.checkpointed() == {job.member}

    does(job, call)

    assert site.gpu.events("blocked")


def test_a_parked_job_ends_by_a_signal_and_by_exiting_with_or_without_room(floor):
    site = floor()
    signalled, shut_out, woken = workers = [site.worker("1GiB", "park") for _ in range(3)]
    other = site.worker("4GiB")
    assert sorted(site.gpu.checkpointed()) == sorted(worker.pid for worker in workers)

    signalled.process.terminate()
    shut_out.send("exit 3")
    assert (signalled.process.wait(60), shut_out.process.wait(60)) == (-signal.SIGTERM, 3)
    ends(other)
    restores = len(site.gpu.events("cuCheckpointProcessRestore"))
    woken.send("exit 4")

    assert woken.process.wait(60) == 4
    assert len(site.gpu.events("cuCheckpointProcessRestore")) == restores + 1
    eventually(lambda: not site.supervisors() and not site.held() and not site.gpu.used())


def test_a_parked_job_wakes_after_its_launcher_and_its_supervisor_were_killed(floor):
    site = floor()
    worker = site.worker("2GiB", "park", keeps=700)
    other = park(site, worker)
    for pid in (worker.process.pid, *site.supervisors()):
        os.kill(pid, signal.SIGKILL)

    worker.send("work 900 1")

    assert worker.answer(0.5) is None
    ends(other)
    assert worker.answer() == "ok 1"
    site.reaches(("resting", 1002))


def test_a_suspended_job_is_passed_over_for_the_next_that_rests(floor):
    site = floor()
    stopped, other = (site.worker("2GiB", "park", keeps=700) for _ in range(2))
    site.reaches(("resting", 1002), ("resting", 1002))
    os.kill(stopped.pid, signal.SIGSTOP)

    site.worker("3GiB")

    assert site.gpu.checkpointed() == {other.pid}


def test_a_job_that_has_just_woken_stays_three_times_as_long_as_that_took(floor):
    site = floor(checkpoints=Checkpoints(ram=0, seconds_per_gib=0.3))
    worker = site.worker("2GiB", "park", keeps=722)
    ends(park(site, worker))
    began = time.monotonic()
    worker.ask("work 0 1")

    park(site, worker)

    assert time.monotonic() - began >= 0.3 * (1 + 3 + 1)


def test_a_process_that_maps_its_own_memory_is_not_parked_after_a_short_pause(floor):
    site = floor()
    console = Console(site, "--memory", "3GiB", "--idle", "park")
    create = "cuda.ask(c_void_p, 'cuMemCreate', ctypes.c_size_t(2 << 20), (ctypes.c_int * 8)(1, 1, 1, 0), 0)"
    last_call = float(console(f"(cuda.start(), __import__('time').time(), {create})[1]"))
    site.reaches(("resting", 302))
    assert time.time() - last_call >= 1.5
    park(site, console)
