"""A job whose memory changes while the card is measured is not mistaken for a program outside the ledger."""

import os

import pytest

from gpu_share import _devices, _settings
from gpu_share._job import room
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import usage
from support.devices.topology import GIB


def use(books, gibibytes):
    """This process holds so much, beside 1 GiB that is listed under no process."""
    books.topology.use(0, gibibytes * GIB, os.getpid())
    books.topology.use(0, (gibibytes + 1) * GIB)


def after_first_call(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def call(*arguments):
        monkeypatch.setattr(owner, name, real)
        found = real(*arguments)
        action()
        return found

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("then", [1, 3], ids=["frees", "takes"])
def test_a_job_whose_use_changes_between_the_drivers_two_answers(books, monkeypatch, then):
    books.cards(8)
    books.reserve(4)
    use(books, 2)
    after_first_call(monkeypatch, _devices, "process_memory", lambda: use(books, then))
    (card,) = _devices.visible({}, "amd")
    assert usage.survey(card, books.ledger.entries()).space.outside == GIB


def test_a_job_that_starts_once_the_ledger_is_read_does_not_lower_the_largest_cap(books, monkeypatch):
    books.cards(8)
    use(books, 0)
    spec = JobSpec(_settings.load(environ={"GPU_SHARE_STATE_DIR": str(books.path)}), environ={})
    after_first_call(monkeypatch, type(books.ledger), "entries", lambda: (books.reserve(4), use(books, 2)))
    assert room.most(spec).size == 7 * GIB
