import os
import shlex
import signal

import pytest

from gpu_share._ledger import Lease, Ledger
from gpu_share._os import proc
from rig import MIB
from support.ledger.site import GPU_SHARE, eventually

CAPPED = """
import sys
from rig import cuda
cuda.start()
block = cuda.allocate(1000)
cuda.free(block)
cuda.allocate(500)
try:
    cuda.allocate(4000)
except Exception:
    print(flush=True)
sys.stdin.read()
"""


def test_a_process_capped_by_the_variable_alone_is_shown_with_its_figures(office):
    office.write("ocr.py", CAPPED)
    env = office.variables | {"GPU_SHARE_MEMORY_LIMIT": "2GiB"}
    process = office.gpu.start([GPU_SHARE[0], "ocr.py"], env=env)
    assert process.stdout.readline()
    (job,) = office.jobs()
    assert (job["state"], job["activity"], job["pid"]) == ("unreserved", "working", process.pid)
    assert job["cards"] == [{"uuid": office.gpu.uuid(), "cap": 2048 * MIB, "used": 800 * MIB}]
    assert (job["peak"], job["refusals"]) == (1300 * MIB, 1)
    assert [each["pid"] for each in job["processes"]] == [process.pid]
    (line,) = (line for line in office.command("status").stdout.splitlines() if office.label in line)
    assert line.split()[:8] == [
        *(job["id"][:8], office.label, "working", office.gpu.uuid()[:12]),
        *("1,300", "800", "2,048", "1"),
    ]
    process.kill()
    process.wait()
    assert office.jobs() == []


def test_a_command_is_whole_in_a_pipe_and_readable_under_latin_1(office):
    name = "Łódź-é-" + "x" * 100 + ".tif"
    office.start("--memory", "1GiB", "sh", "-c", "echo; cat", name).stdout.readline()
    with open(office.gpu.folder / "out", "wb") as file:
        env = office.variables | {"PYTHONIOENCODING": "latin-1"}
        assert office.gpu.start([*GPU_SHARE, "status"], env=env, stdout=file).wait() == 0
    assert f"\\u0141ód\\u017a-é-{'x' * 100}.tif" in (office.gpu.folder / "out").read_text("latin-1")


def test_a_job_is_not_taken_for_the_run_of_the_same_program_around_it(office):
    inner = shlex.join([*GPU_SHARE, "run", "--memory", "1GiB", "sh", "-c", "echo; cat"])
    office.start("--no-reserve", "--memory", "2GiB", "sh", "-c", f"{inner}; true").stdout.readline()
    assert [job["state"] for job in office.jobs()] == ["holding", "unreserved"]


def test_a_suspended_waiter_is_shown_as_stopped_and_others_pass_it(office):
    holder, waiter = office.hold("8GiB"), office.queue("8GiB")
    waiter.send_signal(signal.SIGSTOP)
    holder.communicate()
    (path,) = office.folder.glob("*.job")
    eventually(lambda: os.utime(path, (1, 1)) or [job["activity"] for job in office.jobs()] == ["stopped"])
    office.command("run", "--memory", "8GiB", "--no-wait", "true")
    waiter.send_signal(signal.SIGCONT)
    assert waiter.stdout.readline()


def test_a_job_that_rests_shows_what_it_holds_and_what_it_would_take(office):
    office.hold("4GiB")
    card = office.gpu.uuid()
    with Lease(f"{office.folder}/{office.ids()[0]}.job") as lease:
        lease.settle({card: 600 * MIB}, state="resting", cap=lease.sizes)
    (job,) = office.jobs()
    assert (job["state"], job["activity"]) == ("holding", "resting")
    assert (job["cards"][0]["cap"], job["cards"][0]["working_cap"]) == (600 * MIB, 4096 * MIB)


def test_a_suspended_batch_whose_jobs_have_ended_leaves_the_card_to_others(office):
    office.write("jobs", "touch began; until test -e go; do sleep 0.02; done\ntouch second\n")
    argv = [*GPU_SHARE, "batch", "jobs", "--memory", "8GiB", "-j", "2"]
    batch = office.gpu.start(argv, env=office.variables)
    eventually(lambda: (office.gpu.folder / "began").exists() and len(office.ids()) == 2)
    with Ledger(office.folder, {}).folder.locked():  # unlike Ctrl-Z, SIGSTOP could strike within the lock
        batch.send_signal(signal.SIGSTOP)
        eventually(lambda: proc.process(batch.pid).is_stopped)
    office.write("go", "")
    for path in office.folder.glob("*.job"):
        os.utime(path, (1, 1))
    office.command("run", "--memory", "8GiB", "--timeout", "60", "true")
    assert [job["activity"] for job in office.jobs()] == ["stopped", "stopped"]
    batch.send_signal(signal.SIGCONT)
    assert batch.wait() == 0
    assert (office.gpu.folder / "second").exists()


def test_status_says_that_a_job_is_reserved_in_another_ledger(office):
    office.worker("--memory", "2GiB")
    shown = office.command("status", env={"GPU_SHARE_STATE_DIR": office.gpu.folder / "other"}).stdout
    assert f"Reserved in another ledger, {office.folder}: {office.ids()[0][:8]}. " in shown


@pytest.mark.parametrize("flags", [(), ("--priority", "5")], ids=["without the guard", "with the guard"])
def test_a_job_without_a_cap_is_shown_with_all_that_it_uses(office, flags):
    office.worker(*flags, keep=100)
    (job,) = office.jobs()
    assert job["cards"][0]["used"] == 402 * MIB
