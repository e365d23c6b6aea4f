import json
import sys

import pytest

from gpu_share._history import queries
from gpu_share._sizes import GIB
from rig import MIB
from support.ledger.site import GPU_SHARE, eventually

OUT_OF_MEMORY = "error 2"


def refused(worker, mebibytes):
    worker.send(f"work {mebibytes} 0")
    return worker.answer() == OUT_OF_MEMORY


def held(office):
    return [sum(record.sizes.values()) // MIB for record in office.records() if record.held]


def test_a_raise_waits_for_room_and_only_then_reaches_the_job(office):
    worker, neighbour = office.worker("--memory", "2GiB"), office.hold("5GiB")
    raising = office.gpu.start([*GPU_SHARE, "set", office.ids()[0], "--memory", "4GiB"], env=office.variables)
    assert "waiting for 4,096 MiB: the most room on a GPU is 3,072 MiB" in raising.stderr.readline()
    assert refused(worker, 3000)
    neighbour.communicate()
    assert "has a cap of 4,096 MiB" in raising.communicate()[0]
    assert (refused(worker, 3000), refused(worker, 4000), held(office)) == (False, True, [4096])


def test_a_raise_that_times_out_or_can_never_fit_changes_nothing(office):
    worker, _ = office.worker("--memory", "2GiB"), office.hold("5GiB")
    for size, status, words in (("4GiB", 1, "no room for 4,096 MiB"), ("9GiB", 2, "more than the 8,192 MiB")):
        done = office.command("set", office.ids()[0], "--memory", size, "--timeout", "0s", check=False)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert (refused(worker, 3000), held(office), len(office.ids())) == (True, [2048, 5120], 2)


def test_a_command_that_is_refused_changes_nothing(office):
    office.hold("8GiB"), office.queue("4GiB")
    done = office.command("set", office.ids()[1], "--priority", "3", "--memory", "1GiB", check=False)
    assert (done.returncode, [record.priority for record in office.records()]) == (1, [0, 0])


def test_a_cut_is_pending_and_counts_the_larger_until_the_data_is_freed(office):
    worker = office.worker("--memory", "6GiB", keep=3000, env={"GPU_SHARE_STRICT": "true"})
    assert (
        "a cap of 2,048 MiB, but still holds more"
        in office.command("set", office.ids()[0], "--memory", "2GiB").stdout
    )
    status = office.status()
    assert (status["jobs"][0]["pending"], status["devices"][0]["room"]) == (True, (8192 - 3302) * MIB)
    assert refused(worker, 100)
    waiter = office.queue("6GiB")
    worker.ask("free")
    assert waiter.stdout.readline()
    assert (refused(worker, 1500), refused(worker, 2000), office.jobs()[0]["pending"]) == (False, True, False)


@pytest.mark.parametrize("setting", ["MEMORY_LIMIT", "JOB_LIMIT"])
def test_a_process_that_reserves_for_itself_is_one_job_with_one_cap(office, setting):
    code = "from rig import cuda; cuda.start(); input('\\n'); cuda.allocate(1500)"
    env = office.variables | {"GPU_SHARE_RESERVE": "1", f"GPU_SHARE_{setting}": "1GiB"}
    process = office.gpu.start([sys.executable, "-c", code], env=env)
    process.stdout.readline()
    (job,) = office.jobs()
    assert not office.command("set", job["id"], "--memory", "2GiB").stderr
    assert (process.communicate("\n")[1], process.returncode) == ("", 0)
    (record,) = queries.jobs(office.variables["GPU_SHARE_HISTORY"], queries.Selection(), None)
    assert (record["cap"], record["cap_source"]) == (2 * GIB, "--memory 2GiB (from gpu-share set)")


def test_a_cap_for_each_process_changes_without_a_reservation_too(office):
    worker = office.worker("--no-reserve", env={"GPU_SHARE_MEMORY_LIMIT": "1GiB"})
    office.command("set", office.jobs()[0]["id"], "--memory", "25%")
    assert (refused(worker, 1500), refused(worker, 2000)) == (False, True)


def test_a_job_is_not_cut_below_the_jobs_inside_it(office):
    office.worker("--memory", "6GiB", *GPU_SHARE, "run", "--memory", "3GiB")
    done = office.command("set", office.ids()[0], "--memory", "2GiB", check=False)
    assert "hold or wait for 3,072 MiB" in done.stderr
    assert held(office) == [6144, 3072]


def test_a_new_priority_reorders_the_queue(office):
    holder, first, second = office.hold("8GiB"), office.queue("8GiB"), office.queue("8GiB")
    office.command("set", office.ids()[2], "--priority", "5")
    holder.communicate()
    assert second.stdout.readline()
    eventually(lambda: [(r.held, r.priority) for r in office.records()] == [(False, 0), (True, 5)])
    assert first.poll() is None


def test_a_job_of_another_ledger_is_not_raised_past_its_reservation(office):
    worker, elsewhere = (
        office.worker("--memory", "2GiB"),
        {"GPU_SHARE_STATE_DIR": office.gpu.folder / "other"},
    )
    status = json.loads(office.command("status", "--json", env=elsewhere).stdout)
    (job,) = (job for job in status["unreserved"] if job["label"] == office.label)
    done = office.command("set", job["id"], "--memory", "4GiB", env=elsewhere, check=False)
    assert (done.returncode, f"another ledger, {office.folder}" in done.stderr) == (1, True)
    assert refused(worker, 3000)
