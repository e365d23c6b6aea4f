"""A job has one ID, one folder and one helper, and it survives the loss of that helper."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from gpu_share._supervisor import lock
from support.history.clerk import Clerk
from support.job.desk import DRIVER, ESCAPE
from support.ledger.site import GPU_SHARE, eventually, kill_group

EVERYTHING = {
    "GPU_SHARE_MEMORY_LIMIT": "2GiB",
    "GPU_SHARE_HOST_MEMORY_LIMIT": "150MiB",
    "GPU_SHARE_RESERVE": "true",
    "GPU_SHARE_IDLE": "trim",
}
# Names its pages, and then runs each line of its input as Python.
OBEYS = """
import os, sys, gpu_share
gpu_share.apply()
print(os.environ["_GPU_SHARE_JOB"], flush=True)
for line in sys.stdin:
    exec(line)
"""
STARTS_CUDA = "from rig import cuda; cuda.start(); print(flush=True)"
WAYS = pytest.mark.parametrize("way", [[*GPU_SHARE, "run", "--"], []], ids=["run", "apply"])
MISHAPS = pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])


@pytest.fixture
def desk(simulate):
    return Clerk(simulate())


def start(desk, way, env):
    job = desk.gpu.start([*way, sys.executable, "-c", OBEYS], env=desk.variables | env)
    job.pages = job.stdout.readline().strip().split(":")
    job.supervisor = eventually(lambda: lock.holder(job.pages[-1])).pid
    return job


def tell(job, line):
    print(line, file=job.stdin, flush=True)


def is_replaced(job):
    found = lock.holder(job.pages[-1])
    return found and found.pid != job.supervisor


@WAYS
def test_a_job_with_every_feature_has_one_id_one_folder_and_one_helper(desk, way):
    job = start(desk, way, EVERYTHING)
    tell(job, STARTS_CUDA)
    job.stdout.readline()
    eventually(lambda: len(desk.supervisors()) == 1)
    status = desk.status()
    (shown,) = status["jobs"] + [each for each in status["unreserved"] if each["pid"] == job.pid]
    job.communicate()
    assert all(Path(page).is_relative_to(job.pages[-1]) for page in job.pages)
    assert [record["id"] for record in desk.jobs()] == [shown["id"]]
    eventually(lambda: not desk.supervisors() and not Path(job.pages[-1]).exists())


def test_a_waiter_keeps_its_id_when_it_starts(desk):
    first = desk.hold("6GiB")
    second = desk.queue("6GiB")
    waiting = desk.status()["jobs"][1]["id"]
    first.communicate()
    second.communicate()
    assert desk.jobs(2)[1]["id"] == waiting


@WAYS
def test_no_command_line_shows_the_secret_name_of_the_folder(desk, way):
    job = start(desk, way, EVERYTHING)
    tell(job, STARTS_CUDA)
    job.stdout.readline()
    os.kill(job.supervisor, signal.SIGKILL)
    eventually(lambda: is_replaced(job))
    secret = job.pages[-1].rpartition(".")[2]

    def with_a_supervisor():
        found = desk.processes()
        return found if any(each.info["name"] == "gpu-share-job" for each in found) else None

    public = [str(each.info["cmdline"]) for each in eventually(with_a_supervisor)]
    public += [path.read_text() + path.name for path in desk.folder.glob("*.job")]
    assert len(public) >= 3
    assert not [text for text in public if secret in text]


@WAYS
@MISHAPS
def test_the_ram_limit_holds_after_a_mishap_to_the_supervisor(desk, way, mishap):
    job = start(desk, way, {"GPU_SHARE_HOST_MEMORY_LIMIT": "150MiB"})
    os.kill(job.supervisor, mishap)
    tell(job, "held = b'x' * (300 << 20)")
    assert job.wait() in (137, -signal.SIGKILL)
    assert "host memory limit of 150 MiB" in job.stderr.read()
    assert [(record["outcome"], record["status"]) for record in desk.jobs()] == [("failed", 137)]


@MISHAPS
def test_the_guard_replaces_a_supervisor_whose_launcher_has_gone(desk, mishap):
    job = desk.start_shell(
        f"echo $_GPU_SHARE_JOB; exec 3<&0; sleep 100 | fill {DRIVER} hold & read _; {ESCAPE}"
    )
    job.pages, _ = job.stdout.readline().split(), job.stdout.readline()
    job.supervisor = eventually(lambda: lock.holder(job.pages[0])).pid
    job.kill()
    os.kill(job.supervisor, mishap)
    eventually(lambda: is_replaced(job))
    assert len(desk.records()) == 1
    tell(job, "")
    assert [record["outcome"] for record in desk.jobs()] == ["stopped"]
    eventually(lambda: not desk.records() and not desk.gpu.used())


def test_a_removed_ledger_comes_back_after_the_launcher_was_killed(desk):
    job = desk.start_shell("echo $_GPU_SHARE_JOB; exec cat", "--memory", "6GiB")
    page = job.stdout.readline().strip()
    eventually(lambda: lock.holder(page))
    job.kill()
    desk.folder.rename(desk.folder.with_name("gone"))
    eventually(desk.records)
    assert "no room" in desk.command("run", "--memory", "6GiB", "--no-wait", "true", check=False).stderr


def test_a_wait_ends_at_its_timeout_although_every_supervisor_is_stopped(desk):
    env = {"GPU_SHARE_IDLE_AFTER": "0.1s", "GPU_SHARE_RESERVE_TIMEOUT": "1s"}
    launcher = [*GPU_SHARE, "run", "--memory", "6GiB", "--idle", "trim", "--"]
    worker = desk.gpu.worker(*launcher, env=desk.variables | env)
    worker.ask("start")
    eventually(lambda: [record.state for record in desk.records()] == ["resting"])
    neighbour = desk.hold("6GiB")
    page = psutil.Process(worker.ask("pid")).environ()["_GPU_SHARE_JOB"]
    worker.send("keep 900")

    def stop_the_supervisor_until_answered():
        if found := lock.holder(page):
            os.kill(found.pid, signal.SIGSTOP)
        return worker.answer(0.01)

    assert eventually(stop_the_supervisor_until_answered) == "error 2"
    assert neighbour.poll() is None
    worker.process.communicate()


def test_a_batch_has_one_supervisor_for_all_its_jobs(desk):
    desk.write("jobs", "take 500; touch started.$$; until test -e go; do sleep 0.1; done\n" * 3)
    flags = ["--memory", "1GiB", "--idle", "trim", "-j", "3", "--json"]
    batch = desk.gpu.start([*GPU_SHARE, "batch", "jobs", *flags], env=desk.variables)
    eventually(lambda: len(list(desk.gpu.folder.glob("started.*"))) == 3)
    (first,) = desk.supervisors()
    os.kill(first, signal.SIGSTOP)
    eventually(lambda: len(now := desk.supervisors()) == 1 and now != [first])
    (desk.gpu.folder / "go").touch()
    assert json.loads(batch.communicate()[0])["succeeded"] == 3
    assert [record["outcome"] for record in desk.jobs(3)] == ["succeeded"] * 3


@MISHAPS
def test_resuming_a_killed_batch_first_ends_what_it_has_left(desk, mishap):
    desk.write("jobs", "echo $$ $_GPU_SHARE_JOB >first; exec sleep 100\n")
    batch = desk.gpu.start([*GPU_SHARE, "batch", "jobs"], env=desk.variables)
    first = desk.gpu.folder / "first"
    pid, page = eventually(lambda: first.exists() and first.read_text()).split()
    supervisor = eventually(lambda: lock.holder(page)).pid
    os.killpg(batch.pid, signal.SIGSTOP)
    os.kill(supervisor, mishap)
    kill_group(batch)
    desk.write("jobs", f"! grep -qs '^State:.[RS]' /proc/{pid}/status\n")
    assert json.loads(desk.command("batch", "jobs", "--resume", "--json").stdout)["succeeded"] == 1
    eventually(lambda: not desk.supervisors())


def is_slim(job):
    return not any("pydantic" in each.path for each in psutil.Process(job.pid).memory_maps())


@pytest.mark.parametrize(
    ("ending", "status"), [("exit(7)", 7), ("import signal; signal.pause()", -signal.SIGTERM)]
)
def test_a_launcher_that_has_shed_its_imports_still_ends_as_its_job_did(desk, ending, status):
    job = start(desk, [*GPU_SHARE, "run", "--memory", "2GiB", "--"], {})
    eventually(lambda: is_slim(job))
    os.kill(job.supervisor, signal.SIGKILL)
    eventually(lambda: is_replaced(job))
    tell(job, ending)
    if status < 0:
        job.terminate()
    assert job.wait() == status
    assert [record["status"] for record in desk.jobs()] == [status]
    assert (desk.records(), Path(job.pages[-1]).exists()) == ([], False)


def test_a_folder_that_is_removed_while_the_launcher_sheds_its_imports_comes_back_whole(desk):
    job = start(desk, [*GPU_SHARE, "run", "--memory", "2GiB", "--"], {})
    page = Path(job.pages[-1])
    guard, limits = (page / "libcuda.so.1").read_bytes(), (page / "limits").read_bytes()
    while "_job.launcher" not in Path(f"/proc/{job.pid}/cmdline").read_text():
        time.sleep(0.001)  # the new Python takes longer than this to reach the folder
    job.send_signal(signal.SIGSTOP)
    os.kill(job.supervisor, signal.SIGKILL)
    shutil.rmtree(page)

    job.send_signal(signal.SIGCONT)

    eventually(lambda: is_replaced(job), 30)
    assert ((page / "libcuda.so.1").read_bytes(), (page / "limits").read_bytes()) == (guard, limits)


def test_a_variable_on_a_batchs_line_is_on_no_command_line(desk):
    desk.write("jobs", "LICENCE=hunter2 sh -c 'echo $LICENCE >seen; sleep 100' | cat\n")
    desk.gpu.start([*GPU_SHARE, "batch", "jobs", "--memory", "1GiB"], env=desk.variables)
    seen = desk.gpu.folder / "seen"
    assert eventually(lambda: seen.exists() and seen.read_text()) == "hunter2\n"
    assert not [each for each in desk.processes() if "hunter2" in str(each.info["cmdline"])]
    assert eventually(lambda: desk.status()["jobs"][0]["command"].endswith("| cat"))


def test_a_suspended_job_that_is_cancelled_frees_its_room(desk):
    job = desk.hold("2GiB")
    (listed,) = desk.status()["jobs"]
    os.killpg(job.pid, signal.SIGSTOP)
    desk.command("cancel", listed["id"])
    assert job.wait() == -signal.SIGTERM
    assert desk.records() == []
