"""A job that cannot be a client says why, and runs with time slices."""

import fcntl
import os

import pytest

from gpu_share._mps import joining
from gpu_share._os import mps
from rig import Card
from support.ledger.site import GPU_SHARE, eventually
from support.sharing.floor import ends, hears


def reason(floor, *options, **more):
    worker = floor.client(*options, **more)
    assert worker.ask("work 10 3") == 3
    assert worker.pid not in floor.pids("mpsConnect")
    status, said = ends(worker)
    assert status == 0
    assert said.count("runs with time slices, not MPS: ") == 1, said
    return said


def test_without_the_control_program(mps_floor):
    floor = mps_floor()
    (floor.gpu.folder / "empty").mkdir()
    assert "nvidia-cuda-mps-control is not on the PATH" in reason(
        floor, env={"PATH": floor.gpu.folder / "empty"}
    )


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"cards": [Card(8192, mig=[4096, 4096])]}, "MIG instance"),
        ({"cards": [Card(4096, capability=(6, 1))]}, "older than Volta"),
        ({"driver": "470"}, "a driver before 515"),
    ],
    ids=["MIG", "old card", "old driver"],
)
def test_on_a_gpu_that_cannot(mps_floor, machine, words):
    assert words in reason(mps_floor(**machine))


def test_with_several_gpus(mps_floor):
    assert "it sees 2 GPUs" in reason(mps_floor([4096, 4096]), "--gpus", "2")


def test_without_the_guard(mps_floor):
    floor = mps_floor()
    done = floor.command("run", "--mps", "--", "true", env={"GPU_SHARE_GUARD": "off"})
    assert "not MPS: that needs the guard, and it is switched off" in done.stderr


@pytest.mark.parametrize(
    ("failure", "words"),
    [("daemon-fails", "-d has failed: An instance of"), ("server-fails", "does not start: Failed to start")],
)
def test_when_the_daemon_or_its_server_does_not_start(mps_floor, failure, words):
    floor = mps_floor()
    floor.mps.tell(failure)
    assert words in reason(floor)


@pytest.mark.parametrize("options", [(), ("--request", "1GiB")], ids=["reserved", "to be borrowed"])
def test_when_the_job_needs_the_room_of_the_server(mps_floor, options):
    assert "no room for the MPS server" in reason(mps_floor(), *options, memory="4GiB")


def test_when_a_borrower_would_wait_for_the_room_of_a_server_that_runs(mps_floor):
    floor = mps_floor()
    first = floor.client()
    launcher = [*GPU_SHARE, "run", "--mps", "--request", "1GiB", "--memory", "4GiB", "--"]
    borrower = floor.gpu.worker(*launcher, env=floor.variables)
    borrower.send("work 3500 1")
    hears(borrower.process, "\n")
    ends(first)
    assert borrower.answer() == "ok 1"
    assert floor.pids("mpsConnect") == [first.pid]


def test_when_all_seats_are_taken(mps_floor):
    floor = mps_floor()
    first = floor.client()
    with (floor.mps.folder_of(first.pid) / "seats").open("r+b") as seats:
        fcntl.lockf(seats, fcntl.LOCK_EX | fcntl.LOCK_NB, 47, 1)
        assert "as many clients as it can take" in reason(floor)


@pytest.mark.parametrize(("code", "words"), [("808", "as many clients"), ("805", "does not accept it")])
def test_when_the_server_refuses_the_process(mps_floor, code, words):
    floor = mps_floor()
    floor.mps.tell("refuses", code)
    assert words in reason(floor)


def test_a_server_that_is_busy_for_a_moment_is_waited_for(mps_floor):
    floor = mps_floor()
    floor.mps.tell("refuses", "807 3")
    assert floor.mps.folder_of(floor.client().pid)


def test_when_the_driver_passes_the_daemon_over_in_silence(mps_floor):
    floor = mps_floor()
    floor.mps.tell("ignored")
    assert "the driver has not connected it" in reason(floor)


def test_on_an_older_driver_the_list_of_clients_tells(mps_floor):
    floor = mps_floor(driver="535")
    floor.mps.tell("ignored")
    worker = floor.client()
    assert f"process {worker.pid} runs with time slices" in hears(worker.process, "does not list it")


def test_a_daemon_that_serves_another_user_is_avoided(mps_floor, monkeypatch):
    floor = mps_floor()
    variables = floor.mps.start_by_hand()
    for name in ("PATH", "SIMULATED_GPU"):
        monkeypatch.setenv(name, floor.gpu.env(**floor.variables)[name])
    assert joining.existing(variables) == variables[mps.PIPE_FOLDER]
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(joining.ForeignServerError, match="serves another user"):
            joining.existing(variables)


def test_a_client_of_a_provided_daemon_is_not_parked(mps_floor):
    floor = mps_floor()
    worker = floor.worker(idle="park", env=floor.mps.start_by_hand())
    assert "MPS" in hears(worker.process, "rests but is not parked")


def test_the_file_of_a_dead_daemon_does_not_stop_parking(mps_floor):
    floor = mps_floor()
    variables = floor.mps.start_by_hand()
    floor.mps.close()
    eventually(lambda: not floor.mps.processes())
    assert os.path.exists(f"{variables[mps.PIPE_FOLDER]}/control")
    floor.worker(idle="park", env=variables | {"GPU_SHARE_RELEASE_AFTER": "0.1s"})
    floor.reaches(("parked", 0))


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["--mps", "--idle", "park"], {}),
        (["--mps"], {"GPU_SHARE_IDLE__KRAKEN": "park"}),
        (["--idle", "park"], {"GPU_SHARE_MPS": "true"}),
    ],
)
def test_parking_is_refused_with_swapping_as_the_cure(mps_floor, options, variables):
    done = mps_floor().command("run", *options, "--memory", "1GiB", "--", "true", env=variables, check=False)
    assert done.returncode
    assert "cannot be parked; write swap instead of park" in done.stderr
