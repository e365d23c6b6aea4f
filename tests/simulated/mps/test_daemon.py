"""The first job starts a private daemon, and the last one ends it."""

import os
import shutil
import signal
import stat

import psutil
import pytest

from rig import build
from rig.mps import SERVER
from support.ledger.site import GPU_SHARE, eventually, kill_group
from support.sharing.floor import ends

START = "from rig import cuda; cuda.start(); import os; print(os.getpid())"


def keepers(floor):
    return [each for each in floor.processes() if "gpu_share._mps.keeper" in " ".join(each.info["cmdline"])]


def is_all_gone(floor, folder):
    return not (floor.mps.processes() or keepers(floor) or folder.parent.exists())


def test_jobs_that_start_together_share_one_server(mps_floor):
    floor = mps_floor()
    launcher = [*GPU_SHARE, "run", "--mps", "--memory", "1GiB", "--"]
    workers = [floor.gpu.worker(*launcher, env=floor.variables) for _ in range(3)]
    assert [each.ask("work 100 7") for each in workers] == [7, 7, 7]
    assert len({floor.mps.server_of(each.ask("pid")) for each in workers}) == 1
    assert len(floor.pids("mpsDaemon")) == 1
    assert [ends(each) for each in workers] == [(0, "")] * 3


def test_the_daemon_lasts_until_the_last_job_has_ended(mps_floor):
    floor = mps_floor()
    first, second = floor.client(), floor.client()
    folder = floor.mps.folder_of(second.pid)
    ends(first)
    assert second.ask("work 100 1") == 1
    ends(second)
    eventually(lambda: is_all_gone(floor, folder))
    assert (len(floor.pids("mpsQuit")), floor.gpu.used()) == (1, 0)


def test_the_daemon_ends_after_its_job_was_killed_with_launcher_and_supervisor(mps_floor):
    floor = mps_floor()
    worker = floor.client()
    folder = floor.mps.folder_of(worker.pid)
    os.killpg(worker.process.pid, signal.SIGSTOP)
    for pid in set(floor.supervisors()) - {each.pid for each in keepers(floor)}:
        os.kill(pid, signal.SIGKILL)
    kill_group(worker.process)
    eventually(lambda: is_all_gone(floor, folder))


def test_a_keeper_that_is_killed_is_replaced(mps_floor):
    floor = mps_floor()
    worker = floor.client()
    folder, (keeper,) = floor.mps.folder_of(worker.pid), keepers(floor)
    keeper.kill()
    eventually(lambda: {each.pid for each in keepers(floor)} - {keeper.pid})
    ends(worker)
    eventually(lambda: is_all_gone(floor, folder))


def test_a_daemon_that_does_not_quit_is_killed(mps_floor):
    floor = mps_floor()
    floor.mps.tell("never-quits")
    worker = floor.client()
    folder = floor.mps.folder_of(worker.pid)
    ends(worker)
    eventually(lambda: is_all_gone(floor, folder))


def test_cancelling_the_job_that_started_the_daemon_leaves_it_to_the_others(mps_floor):
    floor = mps_floor()
    first, second = floor.client("--label", "starter"), floor.client()
    server = floor.mps.server_of(second.pid)
    floor.command("cancel", "--label", "starter")
    ends(first)
    assert floor.mps.server_of(floor.client().pid) == server


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stuck"])
def test_a_job_gets_a_new_daemon_if_the_last_does_not_answer(mps_floor, number):
    floor = mps_floor()
    first = floor.client()
    os.kill(floor.pids("mpsDaemon")[0], number)
    second = floor.client()
    assert floor.mps.server_of(second.pid) != floor.mps.server_of(first.pid)


def test_the_server_outlives_the_removal_of_its_folder_while_a_client_works(mps_floor):
    floor = mps_floor()
    worker = floor.client()
    folder, (keeper,) = floor.mps.folder_of(worker.pid), keepers(floor)
    for name in ("seats", "server", "control", "keeper"):
        (folder / name).unlink()
    shutil.rmtree(folder / "jobs")
    with pytest.raises(psutil.TimeoutExpired):
        keeper.wait(1.5)
    assert floor.gpu.used() == 302 + SERVER
    ends(worker)
    eventually(lambda: is_all_gone(floor, folder))


def test_only_its_user_can_reach_the_daemon(mps_floor):
    floor = mps_floor()
    assert stat.S_IMODE(floor.mps.folder_of(floor.client().pid).stat().st_mode) == 0o700


def test_a_job_without_the_flag_is_not_drawn_in(mps_floor):
    floor = mps_floor()
    client = floor.client()
    floor.started("--memory", "1GiB")
    assert floor.pids("mpsConnect") == [client.pid]


def test_a_job_can_decline_mps_that_is_set_for_all(mps_floor):
    floor = mps_floor()
    floor.variables |= {"GPU_SHARE_MPS": "true"}
    client = floor.started("--memory", "1GiB")
    floor.started("--no-mps", "--memory", "1GiB")
    assert floor.pids("mpsConnect") == [client.pid]


def test_a_clients_child_that_declines_mps_is_not_drawn_in(mps_floor):
    floor = mps_floor()
    inner = [*GPU_SHARE, "run", "--no-reserve", "--", str(build.program("worker"))]
    code = f"""{START}
import subprocess
os.putenv("GPU_SHARE_MPS", "false")
subprocess.run({inner}, input=b"start", check=True)"""
    done = floor.command(
        "run", "--memory", "2GiB", "--", GPU_SHARE[0], "-c", code, env={"GPU_SHARE_MPS": "1"}
    )
    assert (len(floor.pids("cuDevicePrimaryCtxRetain")), len(floor.pids("mpsConnect"))) == (2, 1), done.stderr


def test_each_card_has_a_daemon_of_its_own(mps_floor):
    floor = mps_floor([4096, 4096])
    workers = [floor.client(env={"GPU_SHARE_DEVICE_NAMES": "index"}) for _ in range(2)]
    assert len({floor.mps.server_of(each.pid) for each in workers}) == 2
    assert [floor.gpu.used(card) for card in (0, 1)] == [302 + SERVER] * 2


def test_a_job_that_names_its_card_by_index_still_finds_it(mps_floor):
    floor = mps_floor([4096, 4096])
    worker = floor.client("--no-reserve", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert floor.pids("mpsConnect") == [worker.pid]
    assert [floor.gpu.used(card) for card in (0, 1)] == [0, 302 + SERVER]


@pytest.mark.parametrize(
    ("code", "variables"),
    [
        ("import gpu_share; gpu_share.apply(mps=True, memory_limit='1GiB')", {}),
        ("import gpu_share; gpu_share.apply(mps=True, memory_limit='1GiB', reserve=True)", {}),
        ("", {"GPU_SHARE_MPS": "true"}),
        ("", {"GPU_SHARE_MPS": "true", "GPU_SHARE_MEMORY_LIMIT": "1GiB", "GPU_SHARE_RESERVE": "true"}),
    ],
    ids=["apply", "apply with a reservation", "variable", "variable with a reservation"],
)
def test_a_program_that_caps_itself_becomes_a_client(mps_floor, code, variables):
    floor = mps_floor()
    done = floor.gpu.python(f"{code}\n{START}", env=floor.variables | variables)
    assert floor.pids("mpsConnect") == [int(done.stdout)], done.stderr
    eventually(lambda: not floor.mps.processes())


def test_a_job_without_a_cap_becomes_a_client(mps_floor):
    floor = mps_floor()
    assert floor.mps.folder_of(floor.started("--mps").pid)


def test_a_process_with_an_emptied_environment_is_still_a_client(mps_floor):
    floor = mps_floor()
    command = ["env", "-i", f"SIMULATED_GPU={floor.gpu.folder}", build.program("worker")]
    floor.command("run", "--mps", "--memory", "1GiB", "--", *command, input="start\n")
    assert len(floor.pids("mpsConnect")) == 1


def test_a_batch_keeps_one_server_from_job_to_job(mps_floor):
    floor = mps_floor()
    lines = "".join(f"echo work 10 {n} | {build.program('worker')}\n" for n in range(4))
    floor.command("batch", "--mps", "--memory", "1GiB", "--jobs", "2", input=lines)
    assert (len(floor.pids("mpsConnect")), len(floor.pids("mpsDaemon"))) == (4, 1)


def test_a_daemon_that_is_provided_is_used_and_left_running(mps_floor):
    floor = mps_floor()
    worker = floor.client(env=floor.mps.start_by_hand())
    assert floor.mps.folder_of(worker.pid) == floor.gpu.folder / "pipe"
    assert ends(worker) == (0, "")
    assert (len(floor.pids("mpsDaemon")), keepers(floor), floor.pids("mpsQuit")) == (1, [], [])


def test_a_daemon_that_is_provided_also_serves_a_job_on_two_cards(mps_floor):
    floor = mps_floor([4096, 4096])
    worker = floor.client("--gpus", "2", env=floor.mps.start_by_hand())
    assert (floor.pids("mpsConnect"), ends(worker)) == ([worker.pid], (0, ""))


def test_a_daemon_without_the_status_command_serves_too(mps_floor):
    floor = mps_floor(driver="535")
    floor.mps.tell("lacks-status")
    worker = floor.client()
    assert floor.mps.folder_of(worker.pid)


def test_a_program_that_saw_two_cards_becomes_a_client_once_it_has_reserved_one(mps_floor):
    floor = mps_floor([4096, 4096])
    code = "import gpu_share; gpu_share.apply(); gpu_share.apply(memory_limit='1GiB', reserve=True)"
    done = floor.gpu.python(f"{code}\n{START}", env=floor.variables | {"GPU_SHARE_MPS": "true"})
    assert floor.pids("mpsConnect") == [int(done.stdout)], done.stderr
