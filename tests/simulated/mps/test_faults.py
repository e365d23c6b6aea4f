"""One client's fault fails the others. That is said, a fresh server starts, and a batch runs the bystanders again."""

import json
import os
import signal
import sys

import pytest

from support.ledger.site import GPU_SHARE, eventually
from support.sharing.floor import ends, hears

# Waits for the file `go` or for a fault. The culprit fails by itself too.
PAGE = """
import os, sys, time
from rig import cuda
cuda.start()
open(f"{sys.argv[1]}.pid", "w").write(str(os.getpid()))
while not os.path.exists("go"):
    cuda.call("cuCtxSynchronize")
    time.sleep(0.01)
if sys.argv[1] == "large":
    cuda.allocate(1024)
sys.exit(sys.argv[1] == "culprit")
"""


@pytest.mark.parametrize("logged", [True, False], ids=["by the log", "by the status"])
def test_a_bystander_is_told_of_the_fault(mps_floor, logged):
    floor = mps_floor()
    culprit, bystander = floor.client(), floor.client()
    floor.mps.fault(culprit.pid, logged=logged)
    ends(culprit)
    said = hears(bystander.process, "one MPS client has had a fatal GPU fault")
    assert (f"Client process {culprit.pid}" in said) == logged


def test_the_history_says_why_a_bystander_failed(mps_floor):
    floor = mps_floor()
    culprit, bystander = floor.client(), floor.client("--label", "bystander")
    floor.mps.fault(culprit.pid)
    bystander.send("exit 1")
    assert ends(bystander)[0] == 1
    assert "fatal GPU fault" in floor.command("history", "--json", "--label", "bystander").stdout


def test_a_new_job_gets_a_fresh_server_while_the_old_clients_are_still_there(mps_floor):
    floor = mps_floor()
    old = floor.client()
    folder = floor.mps.folder_of(old.pid)
    floor.mps.fault(old.pid, logged=False)
    new = floor.client()
    assert floor.mps.folder_of(new.pid) not in (folder, None)
    ends(old)
    eventually(lambda: not folder.exists())
    assert new.ask("work 10 2") == 2
    assert ends(new) == (0, "")


def test_a_server_that_has_died_is_named_and_replaced(mps_floor):
    floor = mps_floor()
    old = floor.client()
    os.kill(floor.mps.server_of(old.pid), signal.SIGKILL)
    hears(old.process, "the MPS server has crashed or was killed")
    assert floor.mps.folder_of(floor.client().pid) != floor.mps.folder_of(old.pid)


def run_batch(floor, names, meanwhile, *options):
    (floor.gpu.folder / "page.py").write_text(PAGE)
    (floor.gpu.folder / "jobs").write_text("".join(f"{sys.executable} -S page.py {name}\n" for name in names))
    command = [*GPU_SHARE, "batch", "--mps", "--memory", "1GiB", "--jobs", "3", "--json", *options, "jobs"]
    batch = floor.gpu.start(command, env=floor.variables)
    files = [floor.gpu.folder / f"{name}.pid" for name in names[:3]]
    eventually(lambda: all(file.exists() and file.read_text() for file in files))
    meanwhile([int(file.read_text()) for file in files])
    (floor.gpu.folder / "go").touch()
    printed, said = batch.communicate(timeout=120)
    return [(job["outcome"], job["attempts"]) for job in json.loads(printed)["jobs"]], said


def test_a_batch_does_so_too_under_a_daemon_that_is_provided(mps_floor):
    floor = mps_floor()
    floor.variables |= floor.mps.start_by_hand()

    def fault(pids):
        eventually(
            lambda: sum(any(each.used.values()) for each in floor.records()) == 3
        )  # all have been seen
        floor.mps.fault(pids[1])
        for pid in pids:
            floor.sees_the_end_of(pid)

    outcomes, _ = run_batch(floor, ["a", "culprit", "b"], fault)
    assert outcomes == [("succeeded", 2), ("failed", 2), ("succeeded", 2)]
    assert len(floor.pids("mpsConnect")) == 3


def test_a_batch_runs_the_bystanders_again_and_fails_only_the_culprit(mps_floor):
    floor = mps_floor()

    def fault(pids):
        floor.mps.fault(pids[1])
        for pid in pids:
            floor.sees_the_end_of(pid)

    outcomes, said = run_batch(floor, ["a", "culprit", "b", "later"], fault)
    assert outcomes == [("succeeded", 2), ("failed", 2), ("succeeded", 2), ("succeeded", 1)]
    assert said.count("failed every client of its MPS server; it will run again with time slices") == 3
    assert (len(floor.pids("mpsConnect")), len(floor.pids("mpsDaemon"))) == (4, 2)


def test_a_rerun_stays_off_mps_when_its_cap_is_doubled(mps_floor):
    floor = mps_floor()

    def fault(pids):
        floor.mps.fault(pids[0])
        floor.sees_the_end_of(pids[0])

    outcomes, _ = run_batch(floor, ["large"], fault, "--retry-oom")
    assert outcomes == [("succeeded", 3)]
    assert len(floor.pids("mpsConnect")) == 1


def test_an_ordinary_failure_is_not_run_again(mps_floor):
    outcomes, _ = run_batch(mps_floor(), ["a", "culprit", "b"], lambda pids: None)
    assert outcomes == [("succeeded", 1), ("failed", 1), ("succeeded", 1)]
