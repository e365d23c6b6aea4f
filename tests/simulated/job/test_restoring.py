"""What a job needs in order to stay held is brought back, or its loss is said."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from gpu_share._os import proc
from gpu_share._page import folder
from gpu_share._supervisor import lock
from support.job.desk import DRIVER, GIB_2, LENIENT
from support.ledger.site import eventually, kill_group

WAITS = "import sys, gpu_share; gpu_share.apply(); print(flush=True); sys.stdin.read()"


def test_a_removed_page_is_back_and_is_still_the_one_that_the_members_share(desk):
    job = desk.start_shell(f"echo $_GPU_SHARE_JOB; exec 3<&0; sleep 100 | fill {DRIVER} hold & read _; fill")
    page = Path(job.stdout.readline().strip())
    assert job.stdout.readline().strip() == GIB_2
    eventually(lambda: lock.holder(page))
    time.sleep(0.2)  # for the supervisor to have read the folder
    os.rename(page, moved := page.with_name(f"{page.name}-gone"))
    shutil.rmtree(moved)
    # The loader complains too, if `sleep` has been slow to start.
    assert any("control page had gone, and is back" in line for line in iter(job.stderr.readline, ""))
    print(file=job.stdin, flush=True)
    assert job.stderr.readline() == "CUDA error 2\n"


@pytest.mark.parametrize("way", ["run", "RESERVE", "a survivor"])
def test_a_removed_ledger_is_back_before_the_card_is_promised_again(desk, way):
    if way == "RESERVE":
        env = desk.variables | {"GPU_SHARE_RESERVE": "1", "GPU_SHARE_MEMORY_LIMIT": "6GiB"}
        job = desk.gpu.start(["python", "-c", WAITS], env=env)
    else:
        job = desk.start_shell("exec 3<&0; echo; cat <&3" + " &" * (way != "run"), "--memory", "6GiB")
    job.stdout.readline()
    if way == "a survivor":
        job.wait()
    eventually(
        lambda: way == "RESERVE" or desk.records()[0].pid != job.pid
    )  # the launcher has handed it over
    desk.folder.rename(desk.folder.with_name("gone"))
    eventually(lambda: list(desk.folder.glob("*.job")))
    if way != "run":  # a launcher whose supervisor is slow to start puts it back without a word
        assert "record in the ledger had gone, and is back" in job.stderr.readline()
    assert "no room" in desk.command("run", "--memory", "6GiB", "--no-wait", "true", check=False).stderr
    job.stdin.close()
    eventually(lambda: not desk.records())


def test_a_page_lasts_as_long_as_the_jobs_last_process_and_no_longer(desk):
    job = desk.start_shell("echo $_GPU_SHARE_JOB; exec 3<&0; (read _; fill) <&3 &")
    page = Path(job.stdout.readline().strip())
    assert job.wait() == 0
    assert job.communicate("\n") == (f"{GIB_2}\n", "")
    eventually(lambda: not page.exists())
    assert not Path(desk.shell("echo $_GPU_SHARE_JOB").stdout.strip()).exists()
    code = "import gpu_share, os; gpu_share.apply(); print(os.environ['_GPU_SHARE_JOB'])"
    assert not Path(desk.python(code, env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}).stdout.strip()).exists()


def test_the_page_of_a_killed_job_is_swept_and_that_of_a_living_one_is_not(desk):
    killed, living = (desk.start_shell("echo $_GPU_SHARE_JOB; echo $$; exec cat") for _ in range(2))
    left, used = (Path(job.stdout.readline().strip()) for job in (killed, living))
    program = int(killed.stdout.readline())
    # The supervisor would remove the page itself, so it dies first. A stopped launcher cannot replace it.
    supervisor = eventually(lambda: lock.holder(left))
    os.killpg(killed.pid, signal.SIGSTOP)
    os.kill(supervisor.pid, signal.SIGKILL)
    kill_group(killed)
    living.kill()  # its launcher alone
    living.wait()
    eventually(lambda: not (proc.process(program) or proc.process(supervisor.pid) or folder.is_held(left)))
    eventually(lambda: lock.holder(used))
    for page in (left, used):
        os.utime(page, (0, 0))
    desk.shell("true")
    eventually(lambda: not left.exists(), 10)  # another test's job may be the one that is removing it
    assert used.exists()


def test_a_job_that_ends_during_a_sweep_does_not_stop_it(tmp_path, monkeypatch):
    root = tmp_path / "jobs"
    root.mkdir(0o700)
    ending, left = (root / f"{folder.new_job_id()}.secret" for _ in range(2))
    for page in (ending, left):
        page.mkdir()
    os.utime(left, (0, 0))
    scandir = os.scandir

    def list_and_lose_one(path):
        monkeypatch.undo()
        entries = list(scandir(path))
        ending.rmdir()
        return contextlib.nullcontext(entries)

    monkeypatch.setattr(os, "scandir", list_and_lose_one)
    folder._sweep(str(root))
    assert not left.exists()


@pytest.mark.parametrize(("env", "output"), [(LENIENT, "ran\n"), ({}, "")])
def test_a_job_whose_page_cannot_be_written_starts_only_under_strict_false(desk, env, output):
    line = "ulimit -f 16; exec gpu-share run --memory 2GiB echo ran"
    done = desk.gpu.run(["sh", "-c", line], env=desk.variables | env, check=False)
    assert (done.stdout, done.returncode) == (output, not env)
    assert "temporary folder cannot be written (/dev/shm: File too large" in done.stderr


def test_one_settings_file_gives_one_ledger_from_any_folder(desk):
    desk.write("site.env", "GPU_SHARE_STATE_DIR=./new/state\n")
    (elsewhere := desk.gpu.folder / "elsewhere").mkdir()
    flags, env = ("--env-file", "../site.env", "--memory", "2GiB"), {"GPU_SHARE_STATE_DIR": None}
    done = desk.shell("echo $_GPU_SHARE_LEDGER", *flags, env=env, cwd=elsewhere, umask=0o077)
    ledger = desk.gpu.folder / "new" / "state"
    assert done.stdout == f"{ledger}\n"
    assert [path.stat().st_mode & 0o7777 for path in (ledger.parent, ledger)] == [0o755, 0o1777]
