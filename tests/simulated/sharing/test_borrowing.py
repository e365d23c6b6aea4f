"""A job reserves its request, borrows up to its cap, and repays when somebody waits. Each worker holds 302 MiB."""

import os
import signal
import time

import pytest

from gpu_share._ledger import Ledger
from rig import build
from rig.worker import Worker
from support.ledger.site import GPU_SHARE, eventually
from support.sharing.bursts import borrower, reserved, terms, waiters
from support.sharing.floor import SOON, ends, hears


def test_only_the_request_is_reserved(floor):
    site = floor()
    borrower(site)
    assert (reserved(site), terms(site)) == ([1024], [(1024, 3072)])


def test_the_program_sees_its_cap_as_free_on_a_card_that_others_fill(floor):
    site = floor()
    first, second = borrower(site), borrower(site)
    first.ask("keep 2700")
    assert second.ask("room") == 3072 - 302


def test_a_job_borrows_about_what_it_needs(floor):
    site = floor()
    borrower(site).ask("keep 1298")
    assert reserved(site) == [1798]


def test_the_cap_stays_the_limit(floor):
    worker = borrower(floor())
    worker.ask("keep 2770")
    worker.send("keep 2")
    assert worker.answer() == "error 2"


def test_within_its_request_a_job_needs_neither_room_nor_the_ledger(floor):
    site = floor()
    first, second = borrower(site), borrower(site)
    first.ask("keep 2770")
    with Ledger(site.folder, {}).folder.locked(10):
        for size in (100, 400, 722):
            second.ask(f"work {size} 0", timeout=20)
    assert reserved(site) == [3072, 1024]


def test_a_lone_job_keeps_what_it_has_borrowed(floor):
    site = floor()
    borrower(site).ask("work 2700 0")
    time.sleep(1.5)
    assert reserved(site) == [3072]


def test_a_borrower_repays_once_another_waits(floor):
    site = floor()
    first, second = borrower(site), borrower(site)
    first.ask("work 2700 0")

    second.ask("keep 2770")

    assert reserved(site) == [1024, 3072]


def test_a_borrower_repays_for_a_job_that_waits_to_start(floor):
    site = floor([6144])
    first, second = borrower(site), borrower(site)
    first.ask("work 2700 0")
    second.ask("work 2700 0")
    site.hold("2GiB")
    eventually(lambda: reserved(site) == [1024, 1024, 2048])


def test_a_waiter_that_needs_some_jobs_end_has_nobody_repay(floor):
    site = floor()
    borrower(site).ask("work 2700 0")
    site.queue("2GiB")
    time.sleep(1)
    assert reserved(site) == [3072]


def test_an_allocation_waits_for_room_that_is_in_use(floor):
    site = floor()
    first, second = borrower(site), borrower(site)
    first.ask("keep 2700")

    second.send("keep 2700")

    hears(second.process, "waiting for 3,002 MiB")
    first.ask("free")
    assert second.answer() == "ok 1"


def test_a_borrower_that_cannot_repay_is_named(floor):
    site = floor()
    first, second = borrower(site, "1GiB", "3GiB", "--label", "hoarder"), borrower(site)
    first.ask("keep 2700")
    name = site.status()["jobs"][0]["id"][:8]

    second.send("keep 2700")

    assert f"job {name} ('hoarder', 1,978 MiB above its request)" in hears(
        second.process, "so far they cannot"
    )


def test_a_borrower_that_never_pauses_is_named(floor):
    site = floor([5120])
    first = borrower(site, "1GiB", "4GiB", "--label", "busy")
    first.ask("keep 3700")
    first.send("sync 60000")
    second = borrower(site, "1GiB", "2GiB")

    second.send("keep 1500")

    assert "'busy'" in hears(second.process, "so far they cannot")


def test_a_wait_fails_only_at_its_timeout(floor):
    site = floor()
    first, second = borrower(site), borrower(site, env={"GPU_SHARE_RESERVE_TIMEOUT": "1"})
    first.ask("keep 2700")

    second.send("keep 2700")

    assert second.answer() == "error 2"
    hears(second.process, "no room for 3,002 MiB after 1 s")
    assert second.ask("work 100 7") == 7


def test_the_higher_priority_borrows_first(floor):
    site = floor([5120])
    first, low, high = borrower(site), borrower(site), borrower(site, "1GiB", "3GiB", "--priority", "5")
    first.ask("keep 2700")
    for count, worker in enumerate((low, high), start=1):
        worker.send("keep 2700")
        eventually(lambda count=count: len(waiters(site)) == count)

    first.ask("free")

    assert high.answer() == "ok 1"
    assert low.answer(0.3) is None


def test_a_borrower_passes_a_job_that_waits_for_its_end(floor):
    site = floor()
    worker = borrower(site)
    site.queue("3GiB", "--priority", "9")
    assert worker.ask("keep 2700") == 1


@pytest.mark.parametrize("flags", [("3GiB", "--request", "1GiB"), ("512MiB",)])
def test_no_job_is_admitted_into_the_room_that_a_burst_needs(floor, flags):
    site = floor()
    borrower(site), borrower(site)

    done = site.command("run", "--no-wait", "--memory", *flags, "true", check=False)

    assert done.returncode
    assert "2,048 MiB is kept free so that a job with a request can borrow" in done.stderr


def test_two_jobs_are_not_each_lent_half_of_what_they_need(floor):
    site = floor()
    first, second = borrower(site), borrower(site)
    first.ask("keep 1200")

    second.send("keep 1200")

    eventually(lambda: waiters(site))
    first.ask("keep 1500")
    ends(first)
    assert (second.answer(), second.ask("keep 1500")) == ("ok 1", 2)


def test_several_jobs_borrow_at_once_where_that_is_safe(floor):
    site = floor([6144])
    for worker in [borrower(site) for _ in range(3)]:
        worker.ask("keep 900")
    assert reserved(site) == [1352] * 3


def test_a_job_gets_what_is_free_after_a_process_outside_the_ledger_took_its_room(floor):
    site = floor()
    worker = borrower(site)
    site.gpu.set_others(2048)
    assert worker.ask("keep 1200") == 1


def test_a_job_does_not_wait_for_more_than_it_needs(floor):
    site = floor([6144])
    borrower(site, "1GiB", "4GiB").ask("keep 3794")
    assert borrower(site).ask("keep 1700") == 1


def test_a_killed_borrowers_room_is_free(floor):
    site = floor()
    first, second = borrower(site), borrower(site)
    first.ask("keep 2700")
    second.send("keep 2700")
    eventually(lambda: waiters(site))

    os.kill(first.pid, signal.SIGKILL)

    assert second.answer() == "ok 1"


def test_a_new_supervisor_has_the_job_repay(floor):
    site = floor()
    first = borrower(site)
    first.ask("work 2700 0")
    os.kill(*site.supervisors(), signal.SIGKILL)
    assert borrower(site).ask("keep 2700") == 1


def test_a_resting_job_gives_back_its_request_and_takes_it_again(floor):
    site = floor()
    worker = borrower(site, "1GiB", "3GiB", "--idle", "trim", env={"GPU_SHARE_IDLE_AFTER": "2s"})
    worker.ask("work 2000 0")
    site.reaches(("resting", 302))
    assert terms(site) == [(0, 0)]

    worker.ask("keep 100")

    assert (reserved(site), terms(site)) == ([1024], [(1024, 3072)])


def test_a_job_that_was_parked_above_its_request_comes_back_whole(floor):
    site = floor()
    worker = borrower(site, "1GiB", "3GiB", "--idle", "park", env=SOON)
    worker.ask("keep 1500")
    ends(site.worker("4GiB", keeps=3700))
    assert site.gpu.checkpointed() == {worker.pid}
    assert worker.ask("work 1000 5") == 5


def test_a_job_on_two_cards_borrows_all_of_both_or_nothing(floor):
    site = floor([4096, 4096])
    worker = borrower(site, "1GiB", "3GiB", "--gpus", "2")
    worker.ask("work 900 0")
    assert reserved(site) == [6144]

    site.hold("2GiB", "--request", "1GiB", "--gpus", "2", uses=1500)

    eventually(lambda: reserved(site) == [2048, 4096])


def test_jobs_borrow_inside_an_enclosing_reservation(floor):
    site = floor([8192])
    inner = f"{' '.join(GPU_SHARE)} run --memory 3GiB --request 1GiB -- {build.program('worker')}"
    line = f"for n in 1 2; do echo 'work 2700 1' | {inner} & done; wait"
    done = site.command("run", "--memory", "4GiB", "--", "sh", "-c", line)
    assert (done.stdout, site.gpu.peak() <= 4096) == ("ok 1\nok 1\n", True)


def test_a_job_inside_one_that_borrows_reserves_its_own_room(floor):
    site = floor()
    launcher = [*GPU_SHARE, "run", "--memory", "4GiB", "--request", "1GiB", "--"]
    worker = site.gpu.worker(*launcher, *GPU_SHARE, "run", "--memory", "512MiB", "--", env=site.variables)
    worker.ask("start")
    assert reserved(site) == [1024, 512]


class Siblings:
    """Two workers of one job."""

    def __init__(self, site, *flags, env=None):
        paths = [site.gpu.folder / name for name in ("in", "out")]
        for path in paths:
            os.mkfifo(path)
        line = f"$0 <{paths[0]} >{paths[1]} & $0"
        self.first = Worker(site.start(*flags, "--", "sh", "-c", line, build.program("worker"), env=env))
        self.second = Worker(self)
        self.stdin, self.stdout = paths[0].open("w"), paths[1].open()


@pytest.fixture
def siblings():
    made = []

    def make(*arguments, **options):
        made.append(Siblings(*arguments, **options))
        return made[-1].first, made[-1].second

    yield make
    for each in made:
        each.stdin.close()
        each.stdout.close()


def test_processes_share_their_jobs_request_on_a_full_card(floor, siblings):
    site = floor([5120])
    first, second = siblings(
        site, "--memory", "3GiB", "--request", "2GiB", env={"GPU_SHARE_RESERVE_TIMEOUT": "20"}
    )
    first.ask("start")
    borrower(site).ask("keep 2770")

    for worker in (first, second, first, second):
        worker.ask("work 1400 0")

    assert reserved(site) == [2048, 3072]


def test_under_a_cap_for_each_process_each_has_its_own_request(floor, siblings):
    site = floor([8192])
    first, second = siblings(site, env={"GPU_SHARE_MEMORY_LIMIT": "3GiB", "GPU_SHARE_MEMORY_REQUEST": "1GiB"})
    first.ask("start")
    assert terms(site) == [(1024, 3072)]
    second.ask("start")
    assert (reserved(site), terms(site)) == ([2048], [(2048, 6144)])
