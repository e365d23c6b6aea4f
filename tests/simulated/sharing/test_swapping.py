"""A resting job's data moves to pinned host RAM when another needs its room, and its context stays."""

import json
import os
import signal
import sys
import time

import pytest

from rig import Card, Checkpoints
from support.ledger.site import eventually
from support.sharing.floor import ends, hears
from support.sharing.nested import TELLS
from support.sharing.swapping import CARD, CONTEXT, finish, has_copied, moved, push_out, start, swap_out


@pytest.fixture
def site(floor):
    return floor([CARD], context=CONTEXT)


@pytest.mark.parametrize(("driver", "lookup"), [("580", False), ("580", True), ("470", True)])
def test_a_worker_is_swapped_out_for_a_waiter_and_comes_back_with_its_data(floor, driver, lookup):
    site = floor([CARD], context=CONTEXT, driver=driver)
    worker = site.worker("1GiB", "swap", keeps=300, lookup=lookup)
    worker.ask("work 10 5")
    site.reaches(("resting", 402))

    other = push_out(site, 102)
    site.reaches(("parked", 102), ("working", CARD - 102))
    assert site.gpu.used() == 102

    worker.send("work 0 2")
    assert worker.answer(0.3) is None
    other.communicate()
    assert worker.answer() == "ok 7"
    assert ends(worker)[0] == 0


@pytest.mark.parametrize("nvml", ["foreign", "unsized"])
def test_a_swap_needs_no_figures_for_each_process(floor, nvml):
    site = floor([CARD], context=CONTEXT, nvml=nvml)
    job = start(site, "keep(300)", env={"GPU_SHARE_OVERHEAD": f"{CONTEXT}MiB"})
    swap_out(site)
    assert job("is_whole(), cuda.fill(2)") == [True, 1024 - CONTEXT - 300]


def test_only_the_longest_rested_is_swapped(site):
    older, newer = site.worker("1GiB", "swap", keeps=300), site.worker("1GiB", "swap", keeps=200)
    site.reaches(("resting", 402), ("resting", 302))
    push_out(site, 404)
    site.reaches(("parked", 102), ("resting", 302), ("working", CARD - 404))
    assert (ends(newer)[0], ends(older)[0]) == (0, 0)


def test_no_job_is_swapped_for_a_waiter_that_its_context_keeps_out(site):
    site.worker("1GiB", "swap", keeps=300)
    site.reaches(("resting", 402))
    waiter = site.start("--memory", f"{CARD - 50}MiB", "--timeout", "1", "true")
    assert "hold 102 MiB there and cannot leave" in waiter.communicate()[1]
    assert site.gpu.used() == 402


def test_a_resting_job_pins_and_copies_before_anybody_waits(site):
    start(site, "keep(300)")
    has_copied(site, 300)
    pinned = site.gpu.events("cuMemHostRegister_v2")
    swap_out(site)
    assert (site.gpu.events("cuMemHostRegister_v2"), moved(site, "swapOut")) == (pinned, 300)


def test_data_that_has_changed_since_it_was_copied_ahead_is_copied_again(site):
    job = start(site, "(block := keep(40))")
    has_copied(site, 40)
    job("mark(block, 40)")
    swap_out(site)
    assert job("is_whole()") is True


def test_data_that_has_changed_since_the_last_swap_is_copied_again(site):
    job = start(site, "(block := keep(40))")
    for _ in range(2):
        swap_out(site)
        assert job("is_whole() and mark(block, 40) and keep(6) and is_whole()") is True


def test_a_running_kernel_is_waited_for(site):
    worker = site.worker("1GiB", "swap", keeps=40)
    worker.ask("launch 1500")
    swap_out(site, 102)
    assert worker.ask("work 0 1") == 1


def test_a_capture_is_waited_for(site):
    job = start(site, "keep(40)", "(stream := begin_capture())")
    waiter = site.queue(f"{CARD - CONTEXT}MiB")
    time.sleep(0.5)
    assert (site.gpu.used(), job("end_capture(stream)")) == (140, None)
    assert waiter.stdout.readline()


def test_every_thread_waits_until_all_the_data_is_back(floor):
    site = floor([CARD], context=CONTEXT, checkpoints=Checkpoints(ram=0, seconds_per_gib=1))
    job = start(site, "keep(200)")
    swap_out(site)
    assert job("in_threads(4, is_whole)") == [True] * 4


def test_a_forked_child_gets_no_copy_of_the_pinned_ram(floor):
    site = floor([CARD], context=CONTEXT, checkpoints=Checkpoints(ram=1))
    job = start(site, "keep(120)")
    swap_out(site)
    assert job("in_a_child(private_ram)") < 100 < job("private_ram()")
    assert job("is_whole()") is True


def test_pinned_ram_is_given_back_once_the_data_is_freed(site):
    job = start(site, "(block := keep(200))")
    has_copied(site, 200)
    job("drop(block)")
    eventually(
        lambda: len(site.gpu.events("cuMemHostUnregister")) == len(site.gpu.events("cuMemHostRegister_v2"))
    )


@pytest.mark.parametrize("is_nested", [False, True])
def test_one_job_is_copied_in_while_another_is_copied_out(floor, is_nested):
    site = floor([4096 if is_nested else 640], context=CONTEXT)
    env = {}
    if is_nested:
        outer = site.start("--memory", "640MiB", "--", sys.executable, "-S", "-c", TELLS)
        env = json.loads(outer.stdout.readline())
    first, second = (start(site, "keep(384)", memory="500MiB", env=env) for _ in range(2))
    site.gpu.set_checkpoints(Checkpoints(ram=0, seconds_per_gib=5))
    assert second("is_whole()") is True
    before = len(site.gpu.events())

    assert first("is_whole()") is True

    calls = [event.call for event in site.gpu.events()[before:] if event.call in ("swapIn", "swapOut")]
    assert "swapOut" in calls[calls.index("swapIn") :]
    assert site.gpu.peak() <= 640
    site.gpu.set_checkpoints(Checkpoints(ram=0))
    assert second("is_whole()") is True


def test_a_job_that_is_halfway_in_leaves_again_for_an_urgent_one(floor):
    site = floor([1300], context=CONTEXT)
    first, second = (start(site, "keep(640)", memory="760MiB") for _ in range(2))
    site.reaches(("parked", 100), ("resting", 740))
    eventually(lambda: any(record.parkable for record in site.records()))
    os.kill(second.pid, signal.SIGSTOP)  # so it cannot leave when it is asked
    first.send("is_whole()")
    eventually(lambda: site.gpu.used() == 740 + 100 + 384)

    site.command("run", "--memory", "450MiB", "--priority", "5", "--timeout", "40", "true")

    os.kill(second.pid, signal.SIGCONT)
    assert (first.answer(), second("is_whole()")) == (True, True)


def test_a_job_that_exits_while_it_is_copied_ahead_ends_well(floor):
    site = floor([CARD], context=CONTEXT, checkpoints=Checkpoints(ram=0, seconds_per_gib=8))
    job = start(site, "keep(400)")
    has_copied(site, 1)
    assert finish(job) == ""
    assert moved(site, "swapOut") < 400


def test_workers_that_all_ask_at_once_are_swapped_for_each_other(site):
    workers = [site.worker("1200MiB", "swap", keeps=300) for _ in range(4)]
    for turn in (1, 2, 3):
        for worker in workers:
            worker.send("work 700 1")
        assert [worker.answer() for worker in workers] == [f"ok {turn}"] * 4
    assert [event for event in site.gpu.events() if event.result] == []


def test_all_processes_of_a_job_are_swapped_but_only_the_one_that_works_comes_back(site):
    helper = "subprocess.Popen([sys.executable, '-S', __file__], stdin=-1, stdout=-1, text=True)"
    job = start(
        site, "keep(100)", "bool(subprocess := __import__('subprocess'))", f"bool(child := Swapper({helper}))"
    )
    job("child('keep(200)')")
    swap_out(site, 2 * CONTEXT)
    assert (job("child('is_whole()')"), site.gpu.used()) == (True, 400)
    assert job("is_whole()") is True


def test_a_process_on_two_cards_leaves_both_and_comes_back_to_both(floor):
    site = floor([CARD, CARD], context=CONTEXT)
    job = start(site, "keep(100)", "cuda.start(1)", "keep(200)", flags=["--gpus", "2"])
    swap_out(site)
    assert site.gpu.used(1) == CONTEXT
    assert job("is_whole()") is True


def test_status_shows_a_swapped_job_with_what_it_has_moved(site):
    start(site, "keep(300)")
    swap_out(site)
    site.reaches(("parked", CONTEXT))
    [job] = site.status()["jobs"]
    [process], [card] = job["processes"], job["cards"]
    assert (job["activity"], process["activity"], card["parked"] >> 20) == ("swapped", "swapped", 300)


def test_a_swapped_jobs_data_still_counts_against_its_cap(site):
    job = start(site, "keep(600)")
    swap_out(site)
    assert job("cuda.fill(2)") == 1024 - CONTEXT - 600


@pytest.mark.parametrize("size", [0, 300])
def test_release_swaps_a_job_out_though_nobody_waits(site, size):
    job = start(site, *[f"keep({size})"] * bool(size), env={"GPU_SHARE_IDLE_AFTER": "1h"})
    said = site.command("release", site.status()["jobs"][0]["id"])
    assert f"has moved {size} MiB to host RAM, and holds {CONTEXT} MiB" in said.stdout + said.stderr
    assert (site.gpu.used(), job("is_whole()")) == (CONTEXT, True)


def test_a_borrower_that_cannot_trim_repays_by_being_swapped(site):
    job = start(site, "keep(600)", flags=["--request", "300MiB"])
    swap_out(site)
    assert job("is_whole() and keep(300) and is_whole()") is True


def test_a_job_that_is_signalled_while_swapped_ends_and_frees_its_room(site):
    job = start(site, "keep(40)")
    push_out(site)
    job.process.send_signal(signal.SIGTERM)
    job.process.wait(30)
    site.reaches(("working", CARD - CONTEXT))


def test_a_wait_that_times_out_loses_nothing(site):
    job = start(site, "keep(40)", env={"GPU_SHARE_RESERVE_TIMEOUT": "0.5s"})
    other = push_out(site)
    assert job("is_whole()") == {"error": 2}
    other.communicate()
    assert eventually(lambda: job("is_whole()") is True)


@pytest.mark.parametrize(
    ("card", "lines", "variables", "reason"),
    [
        (Card(CARD, virtual_memory=False), [], {}, "lacks the virtual memory calls"),
        (CARD, ["keep(700)"], {"GPU_SHARE_HOST_MEMORY_LIMIT": "600MiB"}, "limit of 600 MiB leaves only"),
        (CARD, ["cuda.call('cuMulticastBindAddr')"], {}, "it shares GPU memory with another device"),
    ],
)
def test_a_job_that_cannot_be_swapped_says_why_and_pins_nothing(floor, card, lines, variables, reason):
    site = floor([card], context=CONTEXT)
    job = start(site, *lines, "keep(40)", env=variables)
    assert "is not swapped" in hears(job.process, reason)
    assert (site.gpu.events("cuMemHostRegister_v2"), job("is_whole()")) == ([], True)


@pytest.mark.parametrize("idle", ["keep", "trim", "park"])
def test_jobs_in_other_modes_keep_the_drivers_own_allocations(site, idle):
    job = start(site, "share(keep(40))", idle=idle)
    assert site.gpu.events("cuMemCreate") == []
    assert "cannot share" not in finish(job)
