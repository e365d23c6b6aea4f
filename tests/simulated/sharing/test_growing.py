"""A reservation grows before a member starts CUDA past it, and under the variable alone only that start waits."""

import select
import sys

import pytest

from rig import build
from rig.worker import Worker
from support.ledger.site import GPU_SHARE, eventually, tenant
from support.sharing.floor import SOON, ends, hears

RESERVES = {"GPU_SHARE_RESERVE": "true", "GPU_SHARE_MEMORY_LIMIT": "3GiB"}
FORKS = """
import os, sys
import gpu_share
from rig import cuda
gpu_share.apply()
pipes = []
for line in sys.stdin:
    if line == "end\\n":
        os.close(pipes.pop(0))
        continue
    theirs, ours = os.pipe()
    pipes.append(ours)
    if not os.fork():
        for pipe in pipes:
            os.close(pipe)
        try:
            cuda.start()
            print("started", flush=True)
        except Exception:
            print("refused", flush=True)
            os._exit(1)
        os.read(theirs, 1)
        os._exit(0)
"""


def tell(job, line):
    print(line, file=job.stdin, flush=True)


def test_each_forked_worker_reserves_its_cap_waits_for_it_and_gives_it_back(floor):
    site = floor([8192])
    server = site.gpu.start([sys.executable, "-c", FORKS], env=site.variables | RESERVES)
    tell(server, "fork")
    assert server.stdout.readline() == "started\n"
    assert site.held() == [("working", 3072)]
    neighbour = site.hold("4GiB")

    tell(server, "fork")
    hears(server, "waiting for 6,144 MiB")
    assert site.gpu.used() == 300
    neighbour.communicate()

    assert server.stdout.readline() == "started\n"
    assert site.held() == [("working", 6144)]
    tell(server, "fork")
    assert server.stdout.readline() == "refused\n"
    hears(server, "gets no GPU memory")
    tell(server, "end")
    site.reaches(("working", 3072))


def test_a_step_with_an_override_reserves_its_own_for_as_long_as_it_runs(floor):
    site = floor([8192])
    worker = build.program("worker")
    for default, before in (({"GPU_SHARE_MEMORY_LIMIT": "2GiB"}, 2048), ({}, 0)):
        variables = {"GPU_SHARE_MEMORY_LIMIT__WORKER": "6GiB", "GPU_SHARE_RESERVE": "true", **default}
        job = site.start("--", "sh", "-c", f"nice {worker}; cat", env=variables)
        site.reaches(("working", before))
        tell(job, "keep 5000")
        assert job.stdout.readline() == "ok 1\n"
        assert site.held() == [("working", 6144)]
        tell(job, "exit 0")
        site.reaches(("working", before))
        job.communicate()


def test_two_jobs_that_each_wait_to_grow_fail_one_wait(floor):
    site = floor([8192])
    servers = [site.gpu.start([sys.executable, "-c", FORKS], env=site.variables | RESERVES) for _ in range(2)]
    for server in servers:  # each must hold its first cap, or the quicker one would get room for two
        tell(server, "fork")
        assert server.stdout.readline() == "started\n"

    for server in servers:
        tell(server, "fork")

    loser = eventually(lambda: select.select([each.stdout for each in servers], [], [], 0)[0])[0]

    assert loser.readline() == "refused\n"
    hears(next(each for each in servers if each.stdout is loser), "(--memory)")


NO_ADAPTER = """
import sys
from rig import cuda
print("loaded", flush=True)
if input() == "work":
    cuda.start()
    print(cuda.memory_info()[1], flush=True)
    input()
"""


def test_without_an_adapter_only_the_start_of_cuda_waits_and_takes_whichever_card_comes_free(floor):
    site = floor([4096, 4096])
    holders = {job.cards: job for job in (site.hold("3GiB"), site.hold("3GiB"))}
    argv, variables = [sys.executable, "-c", NO_ADAPTER], site.variables | RESERVES
    assert site.gpu.run(argv, env=variables, input="help\n").stdout == "loaded\n"
    program = site.gpu.start(argv, env=variables)
    tell(program, "work")
    hears(program, "waiting for 3,072 MiB")

    holders[site.gpu.uuid(1)].communicate()

    assert [program.stdout.readline() for _ in range(2)] == ["loaded\n", "3072\n"]
    assert (site.gpu.used(0), site.gpu.used(1)) == (0, 300)
    assert site.held() == [("working", 3072)] * 2
    program.communicate("\n")
    site.reaches(("working", 3072))


def test_a_child_in_another_language_reserves_under_the_variable_alone(floor):
    site = floor()
    code = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    job = site.gpu.start([sys.executable, "-c", code, *tenant(500)], env=site.variables | RESERVES)
    assert job.stdout.readline()
    assert site.held() == [("working", 3072)]


def test_parking_without_a_reservation_is_said(floor):
    variables = {"GPU_SHARE_IDLE": "park", "GPU_SHARE_MEMORY_LIMIT": "1GiB"}
    said = floor().gpu.python("import gpu_share; gpu_share.apply(); gpu_share.apply()", env=variables).stderr
    assert said.count("only gives back caches, since the job has no reservation") == 1


THREAD_PER_REQUEST = """
import sys, threading
from rig import cuda
def start(): cuda.start(); cuda.allocate(900)
def work(): cuda.start(); cuda.free(cuda.allocate(100))
def check(): cuda.start(); cuda.memory_info()
def serve(name): globals()[name](); print(name, flush=True)
for line in sys.stdin:
    threading.Thread(target=serve, args=line.split()).start()
"""


def test_a_job_that_waits_can_still_be_parked_after_another_threads_call(floor):
    site = floor()
    launcher = [*GPU_SHARE, "run", "--memory", "2800MiB", "--idle", "park", sys.executable, "-c"]
    servers = []
    for count in (1, 2):
        servers.append(Worker(site.gpu.start([*launcher, THREAD_PER_REQUEST], env=site.variables | SOON)))
        servers[-1].send("start")
        assert servers[-1].answer() == "start"
        site.reaches(*[("resting", 1200)] * count)
    other = site.worker("1600MiB")
    for job in site.status()["jobs"][:2]:  # now neither fits beside what the other holds
        site.command("set", job["id"], "--memory", "3GiB")
    for count, server in enumerate(servers, 4):
        server.send("work")
        eventually(lambda: len(site.records()) == count)  # noqa: B023
    for server in servers:
        server.send("check")
        assert server.answer() == "check"

    ends(other)

    assert [server.answer() for server in servers] == ["work"] * 2


@pytest.mark.parametrize("env", [{}, {"GPU_SHARE_MEMORY_REQUEST": "2GiB"}], ids=["whole cap", "request"])
def test_a_job_that_waits_to_load_a_kernel_can_be_parked_for_one_ahead_of_it(floor, env):
    site = floor()
    worker = site.worker("3GiB", "park", keeps=700, env=env)
    site.reaches(("resting", 1002))
    other = site.hold("2GiB")
    worker.send("launch 1")
    hears(worker.process, "waiting for")

    urgent = site.queue("2GiB", "--priority", "1")

    eventually(lambda: site.gpu.checkpointed() == {worker.pid}, 20)
    assert urgent.stdout.readline()
    for job in (other, urgent):
        job.communicate(timeout=60)
    assert (worker.answer(), site.gpu.events("blocked")) == ("ok 0", [])


NEEDS_ROOM = """
import threading, time
from rig import cuda
def load(): cuda.kernel()
def allocate_while_a_thread_is_in_a_call():
    threading.Thread(target=run_kernel).start()
    time.sleep(0.02)
    cuda.allocate(100)
def run_kernel(): cuda.start(); cuda.launch(slow); cuda.synchronize()
cuda.start()
cuda.allocate(700)
slow = cuda.kernel(ms=500)
run_kernel()
print("ready", flush=True)
work = globals()[input()]
try:
    work()
    print("worked", flush=True)
except cuda.OutOfMemoryError:
    print("refused", flush=True)
input()
"""


def start_resting(site, **variables):
    launcher = [*GPU_SHARE, "run", "--memory", "3GiB", "--idle", "park", sys.executable, "-c"]
    job = site.gpu.start([*launcher, NEEDS_ROOM], env=site.variables | SOON | variables)
    assert job.stdout.readline() == "ready\n"
    eventually(lambda: any(each.parkable for each in site.records()), 30)
    return job


@pytest.mark.parametrize("work", ["load", "allocate_while_a_thread_is_in_a_call"])
def test_a_job_that_waits_does_not_keep_its_room_from_one_ahead_of_it(floor, work):
    site = floor()
    job = start_resting(site)
    other = site.hold("2GiB")
    tell(job, work)
    hears(job, "waiting for")

    urgent = site.queue("2GiB", "--priority", "1")

    eventually(site.gpu.checkpointed, 20)
    assert urgent.stdout.readline()
    for each in (other, urgent):
        each.communicate(timeout=60)
    assert (job.stdout.readline(), site.gpu.events("blocked")) == ("worked\n", [])


def test_a_library_is_refused_if_the_job_was_parked_while_it_waited_in_vain(floor):
    site = floor()
    job = start_resting(site, GPU_SHARE_RESERVE_TIMEOUT="20s")
    site.hold("2GiB")
    tell(job, "load")
    hears(job, "waiting for")

    assert site.queue("2GiB", "--priority", "1").stdout.readline()

    assert (job.stdout.readline(), site.gpu.events("blocked")) == ("refused\n", [])
