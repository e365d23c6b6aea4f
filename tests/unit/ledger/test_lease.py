import os
import select
import shutil
import subprocess
import sys

import pytest

from gpu_share._devices import sampling
from gpu_share._ledger import Lease, Ledger, NoRoomError, lease, park_pipe
from support.devices.topology import GIB
from support.ledger.site import eventually


@pytest.fixture
def card(books, monkeypatch):
    monkeypatch.setattr(lease, "GRACE_SECONDS", 0.05)
    return books.cards(8)[0]


def was_asked(held):
    return bool(select.select([held.park_requests], [], [], 0)[0])


def test_a_resting_job_gives_its_room_and_waits_for_all_of_it(books, card):
    held = books.lease(6)
    waiter = books.queue(4)
    books.rest(held, 1)
    other = waiter.poll()
    growth = books.grow(held, 6)
    assert (growth.poll(), held.sizes) == (None, {card: GIB})
    assert "the most room on a GPU is 4,096 MiB" in growth.reason
    other.release()
    assert growth.poll() == held.sizes == {card: 6 * GIB}
    assert [entry.record.state for entry in books.ledger.entries()] == ["working"]


def test_a_waiter_that_asks_for_less_keeps_its_place(books, card):
    first, second, other = books.lease(1), books.lease(1), books.reserve(5)
    early, late = books.grow(first, 7), books.grow(second, 6)
    assert (early.poll(), late.poll()) == (None, None)
    early.resize({card: 6 * GIB})
    assert early.poll() is None
    other.release()
    assert late.poll() is None
    assert early.poll() == {card: 6 * GIB}


def test_settling_never_takes_room(books, card):
    held = books.lease(2)
    books.rest(held, 3)
    assert held.sizes == {card: 2 * GIB}


def test_the_longest_rested_are_parked_and_no_more_than_it_takes(books, card):
    jobs = [books.lease(2) for _ in range(4)]
    for since, held in zip((3, 1, 2, 4), jobs, strict=True):
        books.rest(held, 1.5, since=since, parkable=True)
    books.reserve(2).release()
    assert not any(held.is_asked_to_park() for held in jobs)
    waiter = books.queue(5)
    assert waiter.reason.endswith("idle jobs will leave the GPU for a job that waits")
    assert [was_asked(held) for held in jobs] == [False, True, True, False]
    assert [held.is_asked_to_park() for held in jobs] == [False, True, True, False]
    books.park(jobs[1])
    assert waiter.poll() is None
    assert not jobs[0].is_asked_to_park()
    books.park(jobs[2])
    waiter.poll().release()


def test_nobody_is_parked_in_vain(books, card):
    books.reserve(4)
    held = books.lease(2)
    books.rest(held, 2, parkable=True)
    books.queue(5)
    assert not was_asked(held)
    assert not held.is_asked_to_park()


def test_nobody_is_parked_in_the_stead_of_one_that_is_on_its_way(books, card):
    small, large, working = books.lease(1), books.lease(4), books.reserve(2)
    books.rest(small, 1, since=1, parkable=True)
    books.rest(large, 4, since=2, parkable=True)
    waiter = books.queue(4)
    assert (small.is_asked_to_park(), large.is_asked_to_park()) == (False, True)
    working.release()
    assert waiter.poll() is None
    assert not small.is_asked_to_park()


def test_room_that_is_on_its_way_is_not_taken_early(books, card):
    held = books.lease(8)
    books.rest(held, 8, parkable=True)
    first, second = books.queue(2), books.queue(2)
    books.park(held)
    with second.poll(), first.poll():
        assert not held.is_asked_to_park()


@pytest.mark.parametrize("how", ["gone", "deaf"])
def test_a_job_that_does_not_answer_is_passed_over(books, card, monkeypatch, how):
    first, second = books.lease(4), books.lease(4)
    books.rest(first, 4, since=1, parkable=True)
    books.rest(second, 4, since=2, parkable=True)
    books.queue(4)
    assert not second.is_asked_to_park()
    first.close() if how == "gone" else monkeypatch.setattr(park_pipe, "_ANSWER_SECONDS", -1)
    assert second.is_asked_to_park()


def test_a_job_wakes_only_into_room_that_is_really_free(books, card):
    inside = Ledger(None, books.reserve(6).variables)
    held = books.lease(3, ledger=inside)
    books.park(held)
    books.topology.use(0, 7 * GIB)
    growth = books.grow(held, 3, restoring={card: 2 * GIB})
    assert growth.poll() is None
    assert "only 1,024 MiB is really free" in growth.reason
    books.topology.use(0, 0)
    assert growth.poll() == {card: 3 * GIB}


def test_a_grower_passes_a_waiter_that_needs_what_it_holds(books, card):
    held = books.lease(3)
    books.rest(held, 1)
    assert "jobs that are idle or wait for more hold 1,024 MiB" in books.queue(8).reason
    assert books.grow(held, 3).poll()


def test_of_two_that_wait_for_each_other_exactly_one_fails(books, card):
    reservation = books.reserve(4)
    first, second = books.grow(books.lease(4), 6), books.grow(books.lease(reservation), 6)
    with pytest.raises(NoRoomError, match=r"could never end.*run fewer"):
        eventually(lambda: first.poll() or second.poll())
    assert first.poll() is None
    reservation.release()
    assert first.poll() == {card: 6 * GIB}


def test_a_wait_fails_when_resting_jobs_leave_less_than_anyones_cap(books, card):
    first, second = books.lease(4), books.lease(4)
    for held in (first, second):
        books.rest(held, 3, cap=6)
    with pytest.raises(NoRoomError, match="--idle park"):
        eventually(books.grow(first, 6).poll)


def test_growing_past_the_card_or_the_enclosing_job_fails_at_once(books, card):
    outer = books.reserve(4)
    with pytest.raises(NoRoomError, match="can never fit on the GPUs"):
        books.grow(books.lease(outer), 9).poll()
    with pytest.raises(NoRoomError, match="which holds 4,096 MiB"):
        books.grow(books.lease(1, ledger=Ledger(None, outer.variables)), 5).poll()


def test_a_growth_whose_poller_died_holds_nobody_up(books, card):
    books.reserve(4)
    code = (
        "import os, sys; from gpu_share._ledger import Lease; assert 'pydantic' not in sys.modules;"
        f"assert not Lease({books.reserve(1).path!r}).grow({{{card!r}: 8 << 30}}).poll(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert books.reserve(3)


def test_a_parent_keeps_its_room_for_its_children_and_has_none_to_give_at_rest(books, card):
    outer = books.reserve(6)
    held, inside = books.lease(outer), Ledger(None, outer.variables)
    with books.reserve(2, ledger=inside):
        books.rest(held, 1)
        assert (held.sizes, held.record.state) == ({card: 6 * GIB}, "working")
    books.rest(held, 1)
    child = books.reserve(4, ledger=inside)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | child.variables) as job:
        books.topology.use(0, 3 * GIB, pid=job.pid)
        books.reserve(3)
        with pytest.raises(NoRoomError):
            books.reserve(1)


def test_of_two_that_wait_for_each_other_the_later_is_parked_if_it_can_be(books, card):
    first, second = books.lease(4), books.lease(4)
    for held in (first, second):
        books.rest(held, 3, cap=6, parkable=True)
    early, late = books.grow(first, 6), books.grow(second, 6)
    assert (early.poll(), late.poll()) == (None, None)
    assert (first.is_asked_to_park(), second.is_asked_to_park()) == (False, True)
    books.park(second)
    late.restoring = {card: 3 * GIB}
    assert (late.poll(), early.poll()) == (None, {card: 6 * GIB})
    books.rest(first, 1)
    assert late.poll() == {card: 6 * GIB}


def test_the_launcher_keeps_and_restores_what_a_lease_changed(books, card):
    reservation = books.reserve(6, priority=3, label="ocr")
    held = books.lease(reservation)
    books.rest(held, 2, parkable=True)
    reservation.started(os.getpid())
    reservation.publish(sampling.sample())
    assert held.sizes == {card: 2 * GIB}
    shutil.rmtree(books.path)
    books.rest(held, 1, parkable=True)
    assert reservation.restore()
    (job,) = (entry.record for entry in books.ledger.entries())
    assert (job.sizes, job.state, job.priority, job.label) == ({card: GIB}, "resting", 3, "ocr")
    assert job.pid == os.getpid()
    assert not was_asked(held)
    with books.queue(8):
        assert was_asked(held)
    assert books.grow(held, 6).poll()
    reservation.release()
    assert os.listdir(books.path) == []


def test_a_lease_does_not_keep_its_record_alive(books, card):
    with books.reserve(8) as reservation:
        held = Lease(reservation.path)
    with held:
        assert books.reserve(8)
