"""However we stop a job, its client is ended first. The fixture fails a test in which one dies with work in flight."""

import os
import signal
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from gpu_share._host_memory import cgroup
from gpu_share._job.spec import JobSpec
from gpu_share._job.supervising import prepare_ram_limit
from gpu_share._os import mps
from gpu_share._settings import Settings
from support.ledger.site import GPU_SHARE, eventually
from support.mps.fixtures import MpsFloor
from support.sharing.floor import ends, hears

AT_WORK = """
import os, signal, sys, time
from rig import cuda
cuda.start()
{before}
cuda.launch(cuda.kernel(ms={ms}))
print(os.getpid(), flush=True)
{after}
sys.stdin.read()
"""
ESCAPES = """
import ctypes
behind = ctypes.CDLL(os.environ["_GPU_SHARE_JOB"] + "/libgpu_share_behind.so")
allocate = behind.cuMemAlloc_v2
assert allocate(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(2 << 30)) == 0
"""


@pytest.fixture(params=["ours", "not ours"])
def floor(mps_floor, request):
    """A machine on which every job is a client, and one of them goes on."""
    floor = mps_floor()
    floor.variables |= {"GPU_SHARE_MPS": "true"} if request.param == "ours" else floor.mps.start_by_hand()
    neighbour = floor.started("--memory", "512MiB", "--label", "neighbour")
    yield floor
    assert neighbour.ask("work 10 1") == 1


def at_work(floor, *options, before="", after="", ms=600_000, env=None):
    code = AT_WORK.format(before=before, after=after, ms=ms)
    job = floor.start("--label", "it", *options, "--", sys.executable, "-S", "-c", code, env=env)
    job.client = int(job.stdout.readline())
    return job


def cancel(floor, *options):
    (job,) = (
        each["id"]
        for each in floor.status()["jobs"]
        if each["label"] == "it" and each["state"] != "unreserved"
    )
    return floor.command("cancel", *options, job)


def was_ended_first(floor, job):
    job.wait(60)
    floor.sees_the_end_of(job.client)
    return floor.pids("mpsTerminate") == [job.client]


def test_cancel(floor):
    job = at_work(floor, "--memory", "1GiB")
    cancel(floor)
    assert was_ended_first(floor, job)
    assert job.returncode == -signal.SIGTERM


def test_cancel_of_a_program_that_ignores_sigterm(floor):
    job = at_work(floor, "--memory", "1GiB", before="signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    cancel(floor, "--grace", "0.1")
    assert was_ended_first(floor, job)


def test_a_program_that_saves_its_work_on_sigterm_keeps_its_gpu(floor):
    saves = (
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(cuda.call('cuCtxSynchronize') or print('saved')))"
    )
    job = at_work(floor, "--memory", "1GiB", before=saves, ms=100)
    cancel(floor)
    assert (job.stdout.read(), floor.pids("mpsTerminate")) == ("saved\n", [])


def test_ctrl_c_to_a_program_in_c(floor):
    worker = floor.started("--memory", "1GiB")
    worker.ask("launch 600000")
    worker.process.client = worker.pid
    os.killpg(worker.process.pid, signal.SIGINT)
    assert was_ended_first(floor, worker.process)
    assert worker.process.returncode == -signal.SIGINT


def test_after_ctrl_c_python_waits_for_its_kernels(floor):
    job = at_work(floor, "--memory", "1GiB", ms=2000)
    os.kill(job.client, signal.SIGINT)
    assert job.wait(60) == -signal.SIGINT
    floor.sees_the_end_of(job.client)


def test_a_second_ctrl_c_ends_that_wait(floor):
    job = at_work(
        floor, "--memory", "1GiB", before="import atexit; atexit.register(print, 'bye', flush=True)"
    )
    os.kill(job.client, signal.SIGINT)
    assert job.stdout.readline() == "bye\n"
    client = psutil.Process(job.client)
    eventually(lambda: all(time.sleep(0.02) or client.status() == psutil.STATUS_SLEEPING for _ in range(5)))
    os.kill(job.client, signal.SIGINT)
    assert was_ended_first(floor, job)


def test_the_ram_limit(floor):
    grows = "sys.stdin.readline(); held = b'x' * (200 << 20)"
    job = at_work(floor, "--memory", "1GiB", "--host-memory", "100MiB", after=grows)
    print(file=job.stdin, flush=True)
    assert was_ended_first(floor, job)
    assert job.returncode in (137, -signal.SIGKILL)


@pytest.mark.parametrize(
    ("way", "has_cgroup"), [("--mps", False), ("a provided daemon", False), ("no MPS", True)]
)
def test_a_clients_ram_limit_gets_no_cgroup_which_would_kill_without_warning(
    mps_floor, monkeypatch, way, has_cgroup
):
    floor = mps_floor()
    monkeypatch.setattr(cgroup, "prepare", lambda *_: cgroup.JobCgroup("/delegated", restores_parent=False))
    environ = floor.mps.start_by_hand() if way == "a provided daemon" else {mps.PIPE_FOLDER: os.devnull}
    spec = JobSpec(Settings(host_memory_limit="1GiB", mps=way == "--mps"), environ=environ)
    assert bool(prepare_ram_limit(spec, SimpleNamespace(job_id="it")).cgroup) == has_cgroup


def test_a_batch_that_is_interrupted(floor):
    dies, tells = (
        "signal.signal(signal.SIGINT, signal.SIG_DFL)",
        "os.mkdir(f'at-work-{os.getpid()}'); time.sleep(600)",
    )
    (floor.gpu.folder / "job.py").write_text(AT_WORK.format(before=dies, after=tells, ms=600_000))
    (floor.gpu.folder / "jobs").write_text(f"{sys.executable} -S job.py\n")
    batch = floor.gpu.start([*GPU_SHARE, "batch", "--memory", "1GiB", "jobs"], env=floor.variables)
    batch.client = int(eventually(lambda: list(floor.gpu.folder.glob("at-work-*")))[0].name[8:])
    batch.send_signal(signal.SIGINT)
    assert was_ended_first(floor, batch)


@pytest.mark.parametrize("strict", ["true", None], ids=["by SIGKILL", "by SIGTERM"])
def test_an_escape(floor, strict):
    job = at_work(floor, "--memory", "1GiB", after=ESCAPES, env={"GPU_SHARE_STRICT": strict})
    assert was_ended_first(floor, job)
    assert "The job is stopped" in job.stderr.read()


@pytest.mark.parametrize("by", ["cancel", "a signal to run"])
def test_a_client_without_the_guard(mps_floor, by):
    floor = mps_floor()
    floor.variables |= floor.mps.start_by_hand()
    job = at_work(floor, env={"GPU_SHARE_RESERVE": "true", "GPU_SHARE_GUARD": "off"})
    cancel(floor) if by == "cancel" else job.terminate()
    assert was_ended_first(floor, job)


@pytest.mark.parametrize("refusal", ["with a message", "silent"])
def test_a_daemon_that_is_busy_is_asked_again(mps_floor, refusal):
    floor = mps_floor()
    floor.variables |= floor.mps.start_by_hand()
    job = at_work(floor, "--memory", "1GiB")
    floor.mps.tell("busy-once", refusal)
    job.terminate()
    assert was_ended_first(floor, job)


def test_a_client_that_cannot_be_ended_is_stopped_with_a_warning(mps_floor):
    floor = mps_floor()
    worker = floor.client()
    floor.mps.tell("cannot-terminate")
    worker.process.terminate()
    assert "terminate_client answers '1'" in hears(worker.process, "without a safe end of its MPS client")
    assert ends(worker)[0] == -signal.SIGTERM


def test_a_forked_child_that_is_stopped_leaves_its_parents_client_alone(mps_floor):
    floor = mps_floor()
    forks = "child = os.fork() or time.sleep(600); os.kill(child, 15); print(os.wait()[1], flush=True)"
    job = at_work(floor, "--mps", "--memory", "1GiB", after=forks, ms=1)
    assert (job.stdout.readline(), floor.pids("mpsTerminate")) == ("15\n", [])


def test_the_rig_notices_a_client_that_is_killed_at_work(simulate):
    floor = MpsFloor(simulate())
    try:
        worker = floor.gpu.worker(env=floor.mps.start_by_hand())
        worker.ask("launch 600000")
        worker.process.kill()
        assert eventually(floor.gpu.mistakes) == ["client-killed-at-work"]
    finally:
        floor.mps.close()
