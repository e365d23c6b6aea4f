import os
import signal
import subprocess
import sys

import pytest

from gpu_share import GpuShareError, SettingsError
from gpu_share._control import choosing, ending, jobs
from gpu_share._history import queries
from gpu_share._ledger import Ledger
from gpu_share._ledger.folder import Entry
from gpu_share._ledger.record import LedgerRecord
from gpu_share._os import proc
from support.control.trainer import TRAIN, TRAINER
from support.ledger.site import GPU_SHARE, eventually


def endings(office):
    """The outcomes and reasons in the history, once they are final."""

    def final():
        found = queries.jobs(office.variables["GPU_SHARE_HISTORY"], queries.Selection(), None)
        return all(job["outcome"] != "running" for job in found) and found

    return {(job["outcome"], job["reason"]) for job in eventually(final)}


CANCELLED = {("interrupted", "ended by gpu-share cancel")}


def test_a_waiter_leaves_the_queue_and_a_running_job_ends(office):
    holder, waiter = office.hold("8GiB", uses=1000), office.queue("4GiB")
    first, second = office.ids()
    said = office.command("cancel", first[:6], second).stdout.splitlines()
    assert said == [f"job {second} has left the queue", f"job {first} has ended"]
    assert (holder.wait(), waiter.wait()) == (-signal.SIGTERM, 1)
    assert "ended by gpu-share cancel" in waiter.stderr.read()
    assert (office.ids(), office.gpu.used()) == ([], 0)


def test_a_job_that_ignores_the_signal_is_killed_with_its_daemons_and_no_neighbour(office):
    job = office.start_shell("trap '' TERM; (setsid sleep 600 & echo $!); cat")
    daemon = int(job.stdout.readline())
    neighbour = office.worker("--memory", "1GiB")
    done = office.command("cancel", "--grace", "0.1", office.ids()[0])
    assert "was killed, 0.1 s after SIGTERM" in done.stdout
    assert (job.wait(), proc.process(daemon)) == (-signal.SIGKILL, None)
    assert neighbour.ask("work 2 5") == 5


def test_a_training_run_behind_a_shell_saves_before_its_workers_are_ended(office):
    office.write("train.py", TRAINER)
    office.start_shell(f"{TRAIN} | tee log")
    eventually((office.gpu.folder / "ready").exists)
    office.command("cancel", "--grace", "10m", office.ids()[0])
    assert (office.gpu.folder / "saved").exists()


def test_a_process_capped_by_the_variable_alone_can_be_cancelled(office):
    code = "import sys; from rig import cuda; cuda.start(); print(flush=True); sys.stdin.read()"
    env = office.variables | {"GPU_SHARE_MEMORY_LIMIT": "2GiB"}
    process = office.gpu.start([sys.executable, "-c", code], env=env)
    process.stdout.readline()
    office.command("cancel", office.jobs()[0]["id"])
    assert process.wait() == -signal.SIGTERM
    assert endings(office) == CANCELLED


def test_a_job_that_holds_out_delays_no_other_and_the_history_says_who_ended_them(office):
    stubborn = office.start_shell("trap '' TERM; fill; cat")
    stubborn.stdout.readline()
    other = office.worker("--no-reserve", "--memory", "1GiB")
    ids = [job["id"] for job in office.jobs()]
    cancelling = office.gpu.start([*GPU_SHARE, "cancel", "--grace", "10m", *ids], env=office.variables)
    assert cancelling.stdout.readline() == f"job {ids[1]} has ended\n"
    assert (other.process.wait(), stubborn.poll()) == (-signal.SIGTERM, None)
    stubborn.communicate()
    assert (cancelling.wait(), endings(office)) == (0, CANCELLED)


def test_a_batch_does_not_rerun_a_cancelled_job_that_had_been_refused(office):
    office.write("jobs", "trap 'exit 1' TERM; fill; mkdir ready && sleep 600 & wait\n")
    batch = office.gpu.start(
        [*GPU_SHARE, "batch", "--memory", "1GiB", "--retry-oom", "jobs"], env=office.variables
    )
    eventually((office.gpu.folder / "ready").exists)
    office.command("cancel", office.ids()[0])
    assert "refused" not in "".join(batch.communicate())
    assert (batch.returncode, endings(office)) == (1, CANCELLED)


def test_a_cancelled_job_of_a_batch_does_not_count_as_done_though_it_exits_with_0(office):
    office.write("train.py", TRAINER)
    office.write("jobs", f"exec {TRAIN}\n")
    batch = office.gpu.start([*GPU_SHARE, "batch", "--memory", "1GiB", "jobs"], env=office.variables)
    eventually((office.gpu.folder / "ready").exists)
    office.command("cancel", office.ids()[0])
    assert "line 1: ended by gpu-share cancel" in batch.communicate()[0]
    assert batch.returncode == 1


def test_a_process_that_has_inherited_the_number_is_never_signalled(tmp_path, monkeypatch):
    monkeypatch.setattr(ending, "_STARTING_SECONDS", 0)
    ledger = Ledger(tmp_path, {})
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as heir:
        earlier = proc.process(heir.pid).started - 1
        record = LedgerRecord(
            1, {"a": 1}, True, uid=os.geteuid(), pid=heir.pid, namespace=proc.namespace(), born=earlier
        )
        with ledger.folder.locked() as directory:
            name, descriptor = ledger.folder.create(directory, record)
        with open(descriptor), pytest.raises(GpuShareError, match="container"):
            list(ending.cancel(ledger, choosing.choose(ledger, [name[:16]], []).jobs, 0))
        assert heir.poll() is None


def test_an_id_must_name_one_job_of_our_own():
    ours, theirs = (
        LedgerRecord(1, {}, True, uid=os.geteuid()),
        LedgerRecord(2, {}, True, uid=os.geteuid() + 54321),
    )
    entries = [Entry("abcdef0123456781.job", ours, 0), Entry("abcdef0123456792.job", theirs, 0)]
    known = jobs.gather(entries, [])
    assert choosing.by_id(known, "ABCDEF012345678").id == "abcdef0123456781"
    for given, words in (("", "is empty"), ("abcdef01", "2 IDs begin with"), ("zz", "no job's ID begins")):
        with pytest.raises(SettingsError, match=words):
            choosing.by_id(known, given)
    with pytest.raises(GpuShareError, match="only its owner"):
        choosing.by_id(known, "abcdef012345679")


def test_a_label_in_place_of_an_id_is_pointed_to_its_option():
    record = LedgerRecord(1, {}, True, uid=os.geteuid(), label="night.txt")
    with pytest.raises(SettingsError, match="write --label before it"):
        choosing.by_id(jobs.gather([Entry("abcdef0123456781.job", record, 0)], []), "night.txt")
