import json
import signal
import sys

import psutil
import pytest

from gpu_share._ledger.folder import Folder
from gpu_share._os import proc
from support.batch.jobs import await_file, has_ended, until
from support.control.trainer import TRAIN, TRAINER
from support.ledger.site import GPU_SHARE, eventually


def announce(name, pid="$$"):
    return f"echo {pid} > {name}.new; mv {name}.new {name}"


def process_in(path):
    return psutil.Process(int(await_file(path)))


@pytest.fixture(autouse=True)
def _heeding_ctrl_c():
    """A test run in the background ignores Ctrl-C, and its children would too."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_every_process_of_every_job_and_none_counts_as_done(batches, number):
    at = batches()
    lines = [
        "true",
        f"trap 'touch tidied; exit 0' INT TERM; {announce('a')}; {until('never')}",
        f"sleep 600 & {announce('b', '$!')}; wait",
        f"setsid sleep 600 & {announce('c', '$!')}; wait",
        "touch late",
    ]
    batch = at.start(lines, "-j", "3", "--memory", "1GiB", "--json")
    processes = [process_in(at.folder / name) for name in "abc"]
    batch.send_signal(number)
    summary = json.loads(batch.communicate(timeout=120)[0])
    assert batch.returncode == -number
    assert [job["outcome"] for job in summary["jobs"]] == ["succeeded", *["interrupted"] * 3, "not_started"]
    assert all(map(has_ended, processes))
    assert (at.folder / "tidied").exists()
    assert len(at.read("jobs.logs/state.jsonl")) == 2
    assert not list((at.folder / "ledger").glob("*.job"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_a_training_run_save_before_its_workers_are_ended(batches, number):
    at = batches()
    (at.folder / "train.py").write_text(TRAINER)
    batch = at.start([f"{TRAIN} | tee log"])
    await_file(at.folder / "ready")
    batch.send_signal(number)
    batch.wait(120)
    assert (at.read("saved"), at.read("log")) == ([number.name], ["saving"])


def test_a_second_ctrl_c_kills_a_job_that_will_not_stop(batches):
    at = batches()
    batch = at.start([f"trap 'touch heard' INT TERM; {announce('pid')}; {until('never')}"])
    job = process_in(at.folder / "pid")
    batch.send_signal(signal.SIGINT)
    await_file(at.folder / "heard")
    batch.send_signal(signal.SIGINT)
    assert batch.wait(120) == -signal.SIGINT
    assert has_ended(job)


def test_ctrl_c_is_heard_while_another_process_keeps_the_ledger_locked(batches):
    at = batches()
    with Folder(at.folder / "ledger").locked():
        batch = at.start(["touch ran"])
        assert "keeps the ledger" in batch.stderr.readline()
        batch.send_signal(signal.SIGINT)
        assert batch.wait(120) == -signal.SIGINT
    assert not (at.folder / "ran").exists()


def test_resume_after_a_kill_skips_what_succeeded_and_never_runs_a_job_beside_itself(batches):
    at = batches()
    slow_to_stop = f"trap 'sleep 1; echo stopped >> ran; exit' TERM; {announce('pid')}; {until('go')}"
    lines = [
        "echo first >> ran",
        "echo second >> ran; test -e pid",
        f"if test -e pid; then echo third >> ran; else {slow_to_stop}; fi",
        "echo fourth >> ran",
    ]
    batch = at.start(lines, "-j", "1")
    await_file(at.folder / "pid")
    batch.kill()
    batch.wait()
    done = at.run(["# a new first line", *lines], "--resume", "-j", "1")
    assert done.returncode == 0
    assert "3 succeeded, 1 skipped" in done.stdout
    assert at.read("ran") == ["first", "second", "stopped", "second", "third", "fourth"]


def test_a_job_does_not_run_if_its_batch_is_killed_before_the_supervisor_knows_of_it(batches):
    """Nothing would stop such a job, and a resumed batch would start it again beside itself."""
    at = batches()
    killed_at_the_handover = (
        "import os, runpy\n"
        "from gpu_share._job.running import RunningJob\n"
        "def die(job): print(job.child.pid, flush=True); os.kill(os.getpid(), 9)\n"
        "RunningJob.hand_to_supervisor = die\n"
        "runpy.run_module('gpu_share', run_name='__main__')"
    )
    (at.folder / "list").write_text("echo once >> ran\n")
    killed = at.gpu.run(
        [sys.executable, "-c", killed_at_the_handover, "batch", "list"], env=at.variables, check=False
    )
    assert killed.returncode == -signal.SIGKILL
    eventually(lambda: not proc.identity(int(killed.stdout)))
    at.gpu.run([*GPU_SHARE, "batch", "list", "--resume"], env=at.variables)
    assert at.read("ran") == ["once"]


def test_a_parent_that_ignores_signals_neither_stops_the_batch_nor_hides_a_failure(batches):
    at = batches()
    launcher = (
        "import os, signal, sys\n"
        "for number in (signal.SIGHUP, signal.SIGCHLD): signal.signal(number, signal.SIG_IGN)\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    argv = at.argv(["kill -HUP $PPID", "exit 4"], "--json")
    done = at.gpu.run([sys.executable, "-c", launcher, *argv], env=at.variables, check=False)
    assert [job["status"] for job in json.loads(done.stdout)["jobs"]] == [0, 4]


def test_a_job_that_is_signalled_together_with_the_batch_does_not_count_as_done(batches):
    """Slurm and systemd signal every process at once, and the job may exit with 0 before the batch looks."""
    at = batches()
    lines = ["test -e again || { touch again; trap 'exit 0' TERM; kill $PPID $$; }"]
    assert [job["outcome"] for job in at.jobs(lines)] == ["interrupted"]
    assert [job["outcome"] for job in at.jobs(lines, "--resume")] == ["succeeded"]


def test_ctrl_c_while_the_list_is_read_ends_the_batch_by_that_signal(batches):
    at = batches()
    batch = at.gpu.start([sys.executable, "-m", "gpu_share", "batch"], env=at.variables)
    batch.stdin.write("# more than a pipe holds, so the batch is reading by the end of this write\n" * 30_000)
    batch.stdin.flush()
    batch.send_signal(signal.SIGINT)
    assert batch.wait(120) == -signal.SIGINT
