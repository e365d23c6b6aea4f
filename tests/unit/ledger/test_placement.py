import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_share import SettingsError
from gpu_share._ledger import Ledger, NoRoomError, placement
from gpu_share._ledger.placement import Holding
from gpu_share._ledger.record import LedgerRecord
from gpu_share._ledger.space import Space
from support.devices.topology import GIB
from support.ledger.site import eventually


def where(reservation):
    return [card.uuid for card in reservation.cards]


def test_spread_takes_the_most_room(books):
    small, large = books.cards(8, 12)
    assert [where(books.reserve(3)) for _ in range(3)] == [[large], [large], [small]]


def test_pack_takes_the_least_room_that_fits(books):
    small, large = books.cards(8, 12)
    assert [where(books.reserve(3, policy="pack")) for _ in range(3)] == [[small], [small], [large]]


def test_round_robin_goes_on_after_jobs_end_and_passes_over_a_full_card(books):
    first, second, third = books.cards(8, 8, 8)
    books.reserve(8, on=[second])
    dealt = []
    for _ in range(4):
        with books.reserve(1, policy="round-robin", ledger=Ledger(books.path, {})) as reservation:
            dealt += where(reservation)
    assert dealt == [first, third, first, third]


def test_jobs_without_a_cap_are_spread_and_never_wait(books):
    small, large = books.cards(8, 12)
    assert [where(books.reserve(0)) for _ in range(4)] == [[large], [small], [large], [small]]
    books.reserve(8, gpus=2)
    books.queue(8)
    assert where(books.reserve(0))


def test_a_job_gets_all_of_its_cards_or_none(books):
    first, second = books.cards(8, 8)
    holder = books.reserve(6)
    ticket = books.queue(4, gpus=2)
    assert sum(entry.record.held for entry in books.ledger.entries()) == 1
    holder.release()
    with ticket.wait(5) as reservation:
        assert reservation.sizes == {first: 4 * GIB, second: 4 * GIB}


def test_a_card_is_filled_to_the_byte_and_no_further(books):
    books.cards(8)
    books.topology.use(0, 3 << 20)  # what an idle card shows
    for _ in range(4):
        books.reserve(2)
    with pytest.raises(NoRoomError, match="the most room on a GPU is 0 MiB"):
        books.reserve(1 / GIB)


def test_a_request_above_every_card_fails_without_waiting(books):
    books.cards(8)
    with pytest.raises(SettingsError, match="can never fit"):
        books.reserve(9, timeout=None)


def test_small_jobs_do_not_overtake_a_large_one(books):
    books.cards(8)
    holder = books.reserve(4)
    large = books.queue(7)
    small = books.queue(2)
    assert "1 job is ahead" in small.reason
    holder.release()
    assert small.poll() is None
    with large.wait(5):
        assert small.poll() is None
    small.wait(5).release()


def test_a_waiter_holds_up_only_the_cards_it_could_use(books):
    small, large = books.cards(4, 8)
    books.reserve(4, on=[large])
    books.queue(7, on=[large])
    assert where(books.reserve(1)) == [small]


def test_a_waiter_that_sleeps_through_its_turn_keeps_only_its_own_part(books):
    books.cards(8)
    holder = books.reserve(8)
    books.queue(5)
    holder.release()
    books.reserve(3)
    with pytest.raises(NoRoomError):
        books.reserve(1)


def test_a_waiter_kept_out_by_an_outside_process_soon_holds_up_nobody(books):
    books.cards(8)
    books.topology.use(0, 3 * GIB)
    large, small = books.queue(6), books.queue(1)
    assert "without a reservation hold 3,072 MiB" in large.reason
    eventually(lambda: large.poll() or small.poll()).release()
    assert [entry.record.held for entry in books.ledger.entries()] == [False]
    books.topology.use(0, 0)
    large.wait(5).release()


def test_one_poll_admits_each_job_of_a_long_queue_in_turn(books):
    books.cards(8)
    holder = books.reserve(8)
    waiting = [books.queue(8) for _ in range(12)]
    while waiting:
        holder.release()
        first, *waiting = waiting
        assert not any(ticket.poll() for ticket in waiting)
        holder = first.poll()
        assert holder
        assert not any(ticket.poll() for ticket in waiting)
    holder.release()


def test_a_cancelled_waiter_lets_the_next_one_in(books):
    books.cards(8)
    books.reserve(4)
    large, small = books.queue(7), books.queue(2)
    large.cancel()
    small.poll().release()
    assert len(os.listdir(books.path)) == 1


def test_threads_that_share_a_ledger_never_overbook_and_leak_no_descriptor(books):
    books.cards(8)
    request, running, before = books.request(3), [], len(os.listdir("/proc/self/fd"))

    def job(_):
        with books.ledger.reserve(request, timeout=60) as reservation:
            running.append(reservation)
            subprocess.run(["true"], check=True, pass_fds=reservation.descriptors)
            width = len(running)
            running.remove(reservation)
        return width

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(job, range(40))) <= 2
    assert books.ledger.entries() == []
    assert len(os.listdir("/proc/self/fd")) <= before


def test_nested_jobs_share_their_parent_and_wait_only_for_each_other(books):
    books.cards(8)
    parent = books.reserve(6)
    books.queue(8)
    inside = Ledger(None, parent.variables)
    first = books.reserve(4, ledger=inside)
    books.reserve(4, ledger=Ledger(None, first.variables)).release()
    second = books.queue(4, ledger=inside)
    first.release()
    second.wait(5).release()
    with pytest.raises(SettingsError, match="which holds 6,144 MiB"):
        books.reserve(7, ledger=inside)


def test_a_nested_job_takes_no_more_of_the_card_but_counts_if_its_parent_ends(books):
    books.cards(8)
    parent = books.reserve(6)
    books.reserve(4, ledger=Ledger(None, parent.variables))
    books.reserve(2).release()
    parent.release()
    books.reserve(4)
    with pytest.raises(NoRoomError):
        books.reserve(1)


def test_a_job_inside_one_without_a_cap_reserves_for_itself_and_is_counted_once(books):
    books.cards(8)
    inner = books.reserve(4, ledger=Ledger(None, books.reserve(0).variables))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env=os.environ | inner.variables) as job:
        books.topology.use(0, 3 * GIB, pid=job.pid)
        books.reserve(4)
        with pytest.raises(NoRoomError):
            books.reserve(1)


@pytest.mark.parametrize(
    ("used", "holdings", "outside_before", "room"),
    [
        (0, [Holding(4, 0)], 0, 6),
        (3, [Holding(4, 3)], 0, 6),
        (5, [Holding(4, 3)], 0, 4),
        (6, [Holding(4, 6)], 0, 4),
        (3, [Holding(4, None)], 0, 6),
        (3, [Holding(4, None)], 2, 4),
        (7, [Holding(4, None)], 0, 3),
        (1, [Holding(4, None)], 2, 5),
        (0, [Holding(4, 3)], 0, 6),
    ],
)
def test_room_counts_reservations_and_outside_memory_once_each(used, holdings, outside_before, room):
    assert placement.account(10, used, holdings, outside_before).room == room


def test_the_cards_of_one_job_are_of_one_vendor():
    spaces = {"a": Space(9, group="nvidia"), "b": Space(8, group="amd"), "c": Space(7, group="amd")}
    assert placement.choose(LedgerRecord(1, dict.fromkeys(spaces, 1), gpus=2), spaces) == ["b", "c"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 99), st.lists(st.builds(Holding, st.integers(0, 50), st.none() | st.integers(0, 50))))
def test_room_is_never_more_than_is_free_or_than_is_unreserved(used, holdings):
    room = placement.account(99, used, holdings, 0).room
    assert room <= 99 - used
    assert room <= max(0, 99 - sum(holding.size for holding in holdings))
