"""A parked job comes back, whatever has happened to its page, its ledger or its supervisor."""

import os
import shutil
import signal
from dataclasses import replace

import psutil
import pytest

from gpu_share._ledger import Ledger
from gpu_share._page import Page
from gpu_share._supervisor import lock
from support.ledger.site import eventually
from support.sharing.floor import ends, hears


def page_of(worker):
    return psutil.Process(worker.pid).environ()["_GPU_SHARE_JOB"]


@pytest.mark.parametrize("supervisor", ["stays", "is killed"])
@pytest.mark.parametrize("lost", ["page", "ledger"])
def test_a_job_whose_files_are_removed_while_it_is_parked_waits_wakes_and_parks_again(
    floor, lost, supervisor
):
    site = floor()
    worker = site.worker("2GiB", "park", keeps=700)
    other = site.worker("4GiB")  # it uses little, so only the ledger keeps the first from waking
    site.reaches(("parked", 0), ("working", 4096))
    killed = site.supervisors() if supervisor == "is killed" else ()
    for pid in killed:  # so that it cannot put anything back first
        os.kill(pid, signal.SIGSTOP)
    shutil.rmtree(page_of(worker) if lost == "page" else site.folder, ignore_errors=True)
    for pid in killed:
        os.kill(pid, signal.SIGKILL)

    worker.send("work 900 1")

    assert worker.answer(2) is None
    ends(other)
    assert worker.answer() == "ok 1"
    site.reaches(("resting", 1002))
    ends(site.worker("4GiB"))
    assert worker.ask("work 900 1") == 2


def test_a_waking_job_waits_for_a_slow_launcher_to_put_its_folder_back(floor):
    site = floor()
    worker = site.worker("2GiB", "park", keeps=700)
    ends(site.worker("4GiB"))
    page = page_of(worker)
    supervisor = lock.holder(page).pid
    for pid in (worker.process.pid, supervisor):
        os.kill(pid, signal.SIGSTOP)
    shutil.rmtree(page)
    os.kill(supervisor, signal.SIGKILL)

    worker.send("work 900 1")

    assert worker.answer(2.5) is None
    os.kill(worker.process.pid, signal.SIGCONT)
    assert worker.answer() == "ok 1"


def test_without_a_supervisor_a_parked_job_says_so_and_is_never_restored_blind(floor):
    site = floor()
    worker = site.worker("2GiB", "park", keeps=700)
    other = site.worker("4GiB", keeps=3500)
    page = Page(page_of(worker))
    sound = page.limits
    page.change(replace(sound, supervisor=("/absent/python",)))
    for pid in (worker.process.pid, lock.holder(page.folder).pid):  # the launcher would start a new one
        os.kill(pid, signal.SIGKILL)

    worker.send("work 0 1")

    hears(worker.process, "so it cannot be woken")
    assert worker.answer() == "error 2"
    assert site.gpu.checkpointed() == {worker.pid}
    ends(other)
    page.change(sound)
    eventually(lambda: worker.send("work 0 1") or worker.answer() == "ok 1")


def test_a_long_line_at_the_ledgers_lock_is_not_taken_for_a_broken_ledger(floor):
    site = floor()
    worker = site.worker("2GiB", "trim")
    site.reaches(("resting", 302))
    with Ledger(site.folder, {}).folder.locked() as directory:
        worker.send("work 100 1")
        for _ in range(24):  # past the ten seconds after which a ledger counts as broken
            assert worker.answer(0.5) is None
            os.utime(directory)  # as each taker of the lock does
    assert worker.answer() == "ok 1"
