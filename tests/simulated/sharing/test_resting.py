"""An idle job's reservation shrinks to what it holds, and its next allocation waits for the whole cap."""

import os
import signal
import sys
import time

import pytest

from support.ledger.site import eventually
from support.sharing.floor import SOON, ends, hears


def test_idle_workers_make_room_and_wait_for_their_whole_cap_again(floor):
    site = floor([8192])
    first, second = (site.worker("3GiB", "trim", keeps=298) for _ in range(2))
    site.reaches(("resting", 600), ("resting", 600))
    third = site.worker("6GiB")
    assert first.ask("work 0 1") == 1  # within what it holds

    first.send("work 1000 2")
    assert "waiting for 3,072 MiB" in hears(first.process, "waiting")
    assert first.answer(0) is None
    ends(third)

    assert first.answer() == "ok 3"
    assert second.ask("work 2400 5") == 5
    site.reaches(("resting", 600), ("resting", 600))
    assert site.gpu.checkpointed() == set()


def test_a_job_keeps_its_cap_by_default(floor):
    site = floor()
    site.worker("3GiB")
    site.worker("1GiB", "trim")
    site.reaches(("working", 3072), ("resting", 302))


def test_a_wait_ends_with_reserve_timeout_and_the_worker_goes_on(floor):
    site = floor()
    worker = site.worker("3GiB", "trim", env={"GPU_SHARE_RESERVE_TIMEOUT": "0.2"})
    site.reaches(("resting", 302))
    other = site.worker("3GiB")

    worker.send("work 100 1")

    assert worker.answer() == "error 2"
    assert "raise GPU_SHARE_RESERVE_TIMEOUT" in hears(worker.process, "no room for 3,072 MiB after 0.2 s")
    ends(other)
    eventually(lambda: worker.send("work 100 1") or worker.answer() == "ok 1")
    assert "refused" not in ends(worker)[1]  # its cap was not the cause


def test_a_wait_behind_a_resting_job_says_so_and_ends_when_that_holds_less(floor):
    site = floor()
    first = site.worker("3GiB", "trim", keeps=700)
    site.reaches(("resting", 1002))
    second = site.worker("3GiB", "trim", keeps=1000)
    site.reaches(("resting", 1002), ("resting", 1302))

    first.send("work 100 1")

    assert "--idle park" in hears(first.process, "waiting for 3,072 MiB")
    second.ask("free")
    assert first.answer() == "ok 1"


def test_a_long_kernel_a_long_wait_and_a_capture_are_work(floor):
    site = floor([8192])
    launching, waiting, capturing = workers = [site.worker("2GiB", "trim") for _ in range(3)]
    for worker in workers:
        worker.ask("keep 2")
    launching.ask("launch 60000")
    waiting.send("sync 60000")
    capturing.ask("keep 2")
    capturing.ask("capture")
    site.worker("1GiB", "trim")

    eventually(lambda: site.held()[3] == ("resting", 302))
    time.sleep(0.3)

    assert [state for state, _ in site.held()[:3]] == ["working"] * 3
    capturing.ask("captured")
    eventually(lambda: site.held()[2][0] == "resting")


def test_a_job_that_is_not_on_the_card_holds_nothing(floor):
    site = floor()
    job = site.start("--memory", "3GiB", "--idle", "trim", "--", "cat", env=SOON)
    site.reaches(("resting", 0))
    job.communicate()
    eventually(lambda: not site.supervisors())


WAITS = """
import os
from rig import cuda
import gpu_share
gpu_share.apply(memory_limit="3GiB", reserve=True, idle="trim", idle_after="0.1s")
cuda.start()
input()
try:
    cuda.allocate(500)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_apply_rests_too_and_ctrl_c_ends_its_wait(floor):
    site = floor()
    program = site.gpu.start([sys.executable, "-c", WAITS], env=site.variables)
    site.reaches(("resting", 300))
    site.worker("3GiB")
    print(file=program.stdin, flush=True)
    hears(program, "waiting")

    eventually(lambda: os.kill(program.pid, signal.SIGINT) or time.sleep(0.5) or program.poll() is not None)

    assert program.stdout.read() == "interrupted\n"
    site.reaches(("working", 3072))


@pytest.mark.parametrize("idle", ["trim", "park"])
def test_a_wait_that_has_failed_leaves_no_request_behind(floor, idle):
    site = floor()
    worker = site.worker("3GiB", idle, env={"GPU_SHARE_RESERVE_TIMEOUT": "1"})
    site.reaches(("resting", 302))
    other = site.worker("3GiB")
    worker.send("work 100 1")
    assert worker.answer() == "error 2"

    time.sleep(0.3)
    assert all(record.held for record in site.records())
    ends(other)

    site.reaches(("resting", 302))
    assert worker.ask("work 100 1") == 1


def test_a_suspended_job_that_waits_for_its_cap_holds_nobody_up(floor):
    site = floor()
    worker = site.worker("3GiB", "trim")
    site.reaches(("resting", 302))
    other = site.worker("3GiB")
    worker.send("work 100 1")
    eventually(lambda: len(site.records()) == 3)

    os.kill(worker.pid, signal.SIGSTOP)
    eventually(lambda: len(site.records()) == 2)
    ends(other)
    ends(site.worker("3GiB"))
    os.kill(worker.pid, signal.SIGCONT)

    assert worker.answer() == "ok 1"


def test_a_resting_job_counts_once_where_nvml_lists_no_processes(floor):
    site = floor(nvml="unlisted")
    site.worker("3GiB", "trim", keeps=1200)
    eventually(lambda: site.held()[0][0] == "resting")
    assert site.command("run", "--memory", "2GiB", "--no-wait", "--", "true", check=False).returncode == 0
