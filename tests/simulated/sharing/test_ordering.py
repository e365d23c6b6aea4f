"""While a job of higher priority works on a card, the others hold their launches back."""

import json
import os
import shutil
import signal
import sys
import time

import pytest

from support.ledger.site import GPU_SHARE, NAMESPACE, eventually
from support.sharing.console import SOURCE, Console
from support.sharing.floor import hears
from support.sharing.ordering import PRELUDE, WAYS, Job, having_worked, locked, priorities_file


def pair(site, low=0, high=5):
    """The lower job is being held back by the higher."""
    lower, higher = Job(site, low), Job(site, high)
    higher("keep_busy()")
    assert lower.comes_to_be_held()
    return lower, higher


@pytest.fixture
def outranked(floor):
    """A machine on which every priority seems to work for ever."""
    site = floor()
    with locked(priorities_file(site)):
        yield site


def test_every_way_of_launching_is_held_back(outranked):
    job, ways = Job(outranked), [*WAYS, "lambda: launch(call='cuLaunchGrid')"]
    assert [way for way in ways if not job.comes_to_be_held(way)] == []


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 0), (-999_999_999, 999_999_999)])
def test_only_the_lower_of_two_busy_jobs_is_held_back(floor, low, high):
    lower, higher = pair(floor(), low, high)
    lower("keep_busy()")
    assert (higher("is_held()"), higher("held()")) == ("False", "0.0")


def test_a_middle_priority_yields_to_the_higher_and_holds_back_the_lower(floor):
    site = floor()
    lowest, middle = pair(site, 1, 2)
    Job(site, 3)("keep_busy()")
    assert middle.comes_to_be_held()
    assert lowest.comes_to_be_held()


@pytest.mark.parametrize("priority", [0, 7])
def test_equal_priorities_are_neither_held_back_nor_kept_to_a_short_queue(floor, priority):
    site = floor()
    first, second = Job(site, priority), Job(site, priority)
    first("keep_busy()")
    assert second("is_held(seconds=1)") == "False"
    assert int(second("([launch(100) for _ in range(100)], backlog())[1]")) > 5000
    assert priorities_file(site).exists() == bool(priority)


def test_a_job_on_another_card_holds_nobody_back(floor):
    site = floor([4096, 4096])
    flags = ("--memory", "1GiB", "--gpus", "2")
    lower, higher = Job(site, 0, *flags), Job(site, 5, *flags, device=1)
    higher("keep_busy()")
    assert lower("is_held(seconds=1)") == "False"
    lower("start(1)")
    assert lower.comes_to_be_held()
    lower("start(0)")
    assert lower("is_held()") == "False"


@pytest.mark.parametrize(
    "wait",
    [
        "lambda: cuda.call('cuStreamSynchronize', None)",
        "launched",
        "lambda: cuda.call('cuMemcpyDtoH_v2', byref(c_int()), counter, ctypes.c_size_t(4))",
        "lambda: any(cuda.driver().cuStreamQuery(None) == 0 for _ in iter(int, 1))",
    ],
)
def test_a_job_works_for_as_long_as_it_waits_for_its_kernel(floor, wait):
    site = floor()
    lower, higher = pair(site)
    higher("is_busy.clear()")
    lower.comes_to_be_free()
    higher(f"launch(100_000), in_background({wait})")
    time.sleep(0.5)  # longer than one promise lasts
    assert lower.comes_to_be_held()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_job_holds_nobody_back(floor, how):
    lower, higher = pair(floor())
    higher("os.fork() or time.sleep(600), keep_busy(100_000)")
    os.kill(higher.pid, how)
    assert lower.comes_to_be_free()


def test_a_held_job_keeps_only_a_few_kernels_queued_on_any_stream(floor):
    site = floor()
    job = Job(site)
    for work in ("launch(10)", "launch(10, stream)", "cuda.call('cuGraphLaunch', graph(10), stream)"):
        with having_worked(site, 5, time.time_ns() + 10**9):
            assert job.comes_to_be_held()
            job.comes_to_be_free()
            assert 0 < int(job(f"max(({work}, backlog())[1] for _ in range(40))")) <= 30


def test_a_queue_that_was_deep_before_the_urgent_job_came_is_made_short(floor):
    site = floor()
    job = Job(site)
    step = "time.sleep(max(0, backlog() - 400) / 1000), launch(2)"  # as when the driver's queue is full
    job(f"in_background(lambda: [({step}) for _ in iter(int, 1)])")
    eventually(lambda: int(job("backlog()")) > 300)
    with having_worked(site, 5, time.time_ns()):
        eventually(lambda: int(job("max(time.sleep(0.01) or backlog() for _ in range(30))")) < 50)


def test_a_launch_is_never_timed_between_events_of_two_streams(outranked):
    job = Job(outranked)
    assert job.comes_to_be_held()
    streams = "[c_void_p(cuda.ask(c_void_p, 'cuStreamCreate', 1)) for _ in range(20)]"
    assert job(f"len([launch(1, each) for each in {streams} * 4])") == "80"
    assert outranked.gpu.events("timedAcrossStreams") == []


def test_short_kernels_are_queued_behind_a_long_one_without_waiting_for_it(floor):
    site = floor()
    job = Job(site)
    with having_worked(site, 5, time.time_ns() + 10**9):
        assert job.comes_to_be_held()
        job.comes_to_be_free()
        # Only some short launches are timed, so it may take several rounds to correct a wrong time.
        timed = "[(launch(20), launch()) for _ in range(30)], cuda.synchronize()"
        queued = "launch(200), [launch() for _ in range(6)], backlog()"
        eventually(lambda: int(job(f"({timed}, {queued})[-1]")) > 0, 60)


def test_a_job_that_has_long_been_quiet_leaves_the_queue_alone(floor):
    site = floor()
    with having_worked(site, 5, time.time_ns() - 11 * 10**9):
        job = Job(site)
        assert job("is_held()") == "False"
        assert int(job("([launch(100) for _ in range(100)], backlog())[1]")) > 5000


def test_launches_go_on_behind_a_kernel_that_does_not_end(outranked):
    job = Job(outranked)
    assert job.comes_to_be_held()
    assert job("launch(1_000_000), len([launch() for _ in range(1000)])") == "(None, 1000)"


def test_a_capture_is_neither_held_back_nor_given_events(outranked):
    job = Job(outranked)
    assert job.comes_to_be_held()
    assert job("is_held(lambda: capture(10))") == "False"
    assert outranked.gpu.events("eventCaptured") == []
    assert job.comes_to_be_held()


@pytest.mark.parametrize("call", ["cuEventCreate", "cuEventRecord", "cuEventQuery", "cuEventElapsedTime"])
def test_a_launch_goes_ahead_when_our_own_call_fails(outranked, call):
    outranked.gpu.fail_once(call, 999)
    job = Job(outranked)
    assert job.comes_to_be_held()
    assert job("len([launch() for _ in range(100)])") == "100"
    assert [each.result for each in outranked.gpu.events(call)] == [999]


@pytest.mark.parametrize("driver", ["470", "580"])
def test_no_event_outlives_its_context(floor, driver):
    site = floor(driver=driver)
    with locked(priorities_file(site)):
        job = Job(site)
        assert job.comes_to_be_held()
        job("[launch() for _ in range(10)], cuda.call('cuDevicePrimaryCtxReset_v2', 0), start()")
        assert int(job("max((launch(10), backlog())[1] for _ in range(20))")) <= 60
    assert site.gpu.mistakes() == []


def test_whatever_others_claim_a_job_keeps_a_tenth_of_the_time(outranked):
    job = Job(outranked)
    assert job.comes_to_be_held()
    job("[in_background(lambda: [launch() for _ in iter(lambda: time.sleep(0.001), 1)]) for _ in range(3)]")
    readings = [eval(job(f"time.sleep({pause}) or (held(), time.monotonic())")) for pause in (0, 4)]
    held, passed = (after - before for before, after in zip(*readings, strict=True))
    assert 0.3 < held / passed <= 0.9


def test_what_the_shared_file_holds_does_not_matter(floor):
    site = floor()
    lower, higher = pair(site)
    (path := priorities_file(site)).chmod(0o644)
    for content in (os.urandom(1 << 16), b""):
        path.write_bytes(content)
        assert lower.comes_to_be_held()
    assert higher("is_held()") == "False"


@pytest.mark.parametrize(
    "remove", [lambda site: priorities_file(site).unlink(), lambda site: shutil.rmtree(site.folder, True)]
)
def test_the_order_comes_back_after_its_file_was_removed(floor, remove):
    site = floor()
    lower, _ = pair(site)
    remove(site)
    eventually(priorities_file(site).exists)
    time.sleep(0.5)  # until both have let go of the old file
    assert lower.comes_to_be_held()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path.parent)])
def test_a_job_runs_unordered_and_says_so_if_the_file_is_something_else(floor, make):
    site = floor()
    site.folder.mkdir()
    make(priorities_file(site))
    job = Job(site, 5)
    hears(job.process, "does not order its kernels")
    assert job("is_held(seconds=0.1)") == "False"


def test_the_order_comes_back_after_a_program_has_closed_our_descriptor(floor):
    lower, higher = pair(floor())
    ours = "[int(n) for n in os.listdir('/proc/self/fd') if 'priorities' in os.path.realpath(f'/proc/self/fd/{n}')]"
    (number,) = eval(higher(ours))
    higher(f"os.dup2(0, {number})")
    eventually(lambda: higher(ours) != "[]")
    assert higher(f"os.path.sameopenfile(0, {number})") == "True"
    assert lower.comes_to_be_held()


def test_a_job_in_another_container_is_yielded_to(floor):
    site = floor()
    lower = Job(site)
    argv = [*NAMESPACE, *GPU_SHARE, "run", "--memory", "1GiB", "--priority", "5", "--", sys.executable, "-c"]
    site.gpu.start([*argv, f"{PRELUDE}start(); keep_busy(){SOURCE}"], env=site.variables)
    assert lower.comes_to_be_held()


def test_set_reverses_the_order_of_running_jobs(floor):
    site = floor()
    first, second = pair(site)
    first("keep_busy()")
    (job,) = (each for each in site.status()["jobs"] if not each["priority"])
    site.command("set", job["id"], "--priority", "9")
    assert second.comes_to_be_held()
    assert first.comes_to_be_free()


def test_a_priority_that_was_set_during_the_wait_orders_the_kernels(floor):
    site = floor()
    lower, holder = Job(site), site.hold("3GiB")
    argv = ["--memory", "1GiB", "--", sys.executable, "-c", f"{PRELUDE}start(); keep_busy(){SOURCE}"]
    hears(site.start(*argv), "waiting for")
    site.command("set", site.status()["jobs"][-1]["id"], "--priority", "9")
    holder.communicate()
    assert lower.comes_to_be_held()


@pytest.mark.parametrize(
    ("flags", "variables", "prelude"),
    [
        (["--priority", "5"], {}, ""),
        ([], {"GPU_SHARE_PRIORITY": "5"}, ""),
        ([], {"GPU_SHARE_MEMORY_LIMIT": "1GiB", "GPU_SHARE_RESERVE": "true", "GPU_SHARE_PRIORITY": "5"}, ""),
        (
            [],
            {"GPU_SHARE_MEMORY_LIMIT": "1GiB"},
            "import gpu_share; gpu_share.apply(); gpu_share.apply(priority=5)",
        ),
    ],
)
def test_a_priority_counts_by_every_way_in(floor, flags, variables, prelude):
    site = floor()
    lower, higher = Job(site), Console(site, *flags, env=variables, prelude=prelude + PRELUDE)
    higher("start(), keep_busy()")
    assert lower.comes_to_be_held()


def test_a_priority_that_comes_after_cudas_start_says_that_it_orders_nothing(floor):
    done = floor().gpu.python(
        "import gpu_share; from rig import cuda; cuda.start(); gpu_share.apply(priority=5)"
    )
    assert "does not order kernels without the guard: the CUDA driver was loaded before" in done.stderr


def test_a_held_job_is_parked_when_it_rests_and_is_held_again_when_it_wakes(outranked):
    job = Job(outranked, 0, "--memory", "1GiB", "--idle", "park", env={"GPU_SHARE_RELEASE_AFTER": "0.2s"})
    for _ in range(2):
        assert job.comes_to_be_held()
        outranked.reaches(("parked", 0))
    assert outranked.gpu.events("blocked") == []


def test_status_and_the_history_say_how_long_a_job_was_held_back(outranked):
    job = Job(outranked)
    eventually(lambda: job.comes_to_be_held() and float(job("held()")) > 1)
    held = round(float(job("held()")), 3)

    assert outranked.status()["jobs"][0]["held_back_seconds"] == held
    assert f"held back 0:00:0{int(held)}" in outranked.command("status").stdout
    job.process.communicate()
    assert json.loads(outranked.command("history", "--json").stdout)["jobs"][0]["held_back_seconds"] == held
    assert f"held back {held:.1f}s" in outranked.command("history").stdout
