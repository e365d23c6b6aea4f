"""`status`, `set` and `cancel` on a batch as a whole."""

import json
import os
import shutil
import signal
import sys

import pytest

from gpu_share._control import batches as known_batches
from gpu_share._ledger import Ledger
from support.batch.jobs import await_file, until
from support.ledger.site import eventually


def gated(name):
    """A job that says when it has started, and ends when it is told to."""
    return f"touch {name}.up; {until(f'{name}.go')}"


def seen(at, **wanted):
    """The batch, once its state has these values."""

    def matching():
        found = known_batches.of_ledger(Ledger(at.folder / "ledger", {}))
        return [each for each in found if wanted.items() <= each.state._asdict().items()]

    return eventually(matching)[0]


def records(at):
    return [entry.record for entry in Ledger(at.folder / "ledger", {}).entries()]


def let_end(at, *names):
    for name in names:
        (at.folder / f"{name}.go").touch()


def summary(batch):
    return [job["outcome"] for job in json.loads(batch.communicate(timeout=120)[0])["jobs"]]


def test_status_shows_a_batch_as_one_entry_with_its_counts(batches):
    at = batches()
    batch = at.start(["sleep 1", "false", *map(gated, "abcde")], "-j", "2", "--memory", "1GiB")
    known = seen(at, running=2, done=1, failed=1)
    status = json.loads(at.command("status", "--json").stdout)
    (shown,) = status["batches"]
    assert [shown[key] for key in ("running", "waiting", "done", "failed")] == [2, 3, 1, 1]
    assert (shown["id"], shown["pid"], shown["label"]) == (known.id, batch.pid, "jobs")
    assert shown["seconds_left"] >= 1
    assert sorted(shown["jobs"]) == sorted(job["id"] for job in status["jobs"])
    (row,) = (line for line in at.command("status").stdout.splitlines() if line.startswith(known.id[:8]))
    assert row.split()[1:9] == ["jobs", "running", "2", "of", "2", "3", "1", "1"]


def test_a_paused_batch_starts_nothing_until_it_gets_a_width(batches):
    at = batches()
    batch = at.start(map(gated, "abc"), "-j", "1", "--json")
    batch_id = seen(at, running=1).id
    assert "paused, with 1 still running" in at.command("set", batch_id[:8], "--jobs", "0").stdout
    let_end(at, "a")
    seen(at, activity="paused", running=0, done=1, waiting=2, seconds_left=None)
    at.command("set", batch_id, "--jobs", "2")
    seen(at, activity="running", running=2)
    let_end(at, "b", "c")
    assert summary(batch) == ["succeeded"] * 3


def test_a_paused_batch_keeps_no_place_in_the_queue(batches):
    at = batches()
    at.start(map(gated, "ab"), "-j", "2", "--memory", "5GiB")
    eventually(lambda: len(records(at)) == 2)
    at.command("set", seen(at).id, "--jobs", "0")
    eventually(lambda: [record.held for record in records(at)] == [True])


def test_a_new_priority_reaches_running_waiting_and_later_jobs_unless_their_line_has_one(batches):
    at = batches()
    lines = [f"--priority 9 --label own {gated('a')}", *(f"--label {name} {gated(name)}" for name in "bcd")]
    at.start(lines, "-j", "4", "--memory", "3GiB", "--priority", "1")
    eventually(lambda: len(records(at)) == 3)
    at.command("set", seen(at).id, "--priority", "-5")
    eventually(lambda: {r.label: r.priority for r in records(at)} == {"own": 9, "b": -5, "c": -5})
    let_end(at, "b", "c")
    await_file(at.folder / "d.up")
    assert {record.label: record.priority for record in records(at)}["d"] == -5


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_cancelled_batch_ends_whole_so_that_it_can_be_resumed(batches, is_suspended):
    at, lines = batches(), ["echo ran >> once", f"trap 'exit 0' TERM; {gated('a')}", "touch late"]
    batch = at.start(lines, "-j", "1", "--memory", "1GiB", "--json")
    await_file(at.folder / "a.up")
    known = seen(at, running=1, done=1)
    if is_suspended:
        batch.send_signal(signal.SIGSTOP)
    assert "--resume" in at.command("cancel", known.id).stdout
    assert not records(at)
    assert summary(batch) == ["succeeded", "interrupted", "not_started"]
    let_end(at, "a")
    assert [job["outcome"] for job in at.jobs(lines, "--resume")] == ["skipped", "succeeded", "succeeded"]


def test_a_batch_that_is_stopping_can_no_longer_be_set(batches):
    at = batches()
    batch = at.start([f"trap '' TERM; {gated('a')}"], "--json")
    await_file(at.folder / "a.up")
    known = seen(at, running=1)
    known_batches.begin_to_cancel(known, 600)
    assert "is stopping" in at.command("set", known.id, "--jobs", "3", check=False).stderr
    let_end(at, "a")
    assert summary(batch) == ["interrupted"]


def test_a_label_names_a_batch_together_with_other_jobs(batches):
    at, label = batches(), os.urandom(4).hex()
    batch = at.start(map(gated, "ab"), "-j", "1", "--memory", "1GiB", "--label", label, "--json")
    run = [sys.executable, "-m", "gpu_share", "run"]
    seen(at, running=1)
    others = [
        at.gpu.start([*run, "--memory", "1GiB", "--label", name, "sh", "-c", gated(name)], env=at.variables)
        for name in (label, "other")
    ]
    for name in (label, "other"):
        await_file(at.folder / f"{name}.up")
    at.command("set", "--label", label, "--priority", "3")
    assert sorted((r.priority, r.label) for r in records(at)) == [(0, "other"), (3, label), (3, label)]
    at.command("cancel", "--label", label)
    assert summary(batch) == ["interrupted", "not_started"]
    assert others[0].wait(60) == -signal.SIGTERM
    assert [record.label for record in records(at)] == ["other"]


def test_what_does_not_fit_a_batch_or_a_job_is_refused(batches):
    at = batches()
    at.start([gated("a")], "--memory", "1GiB")
    known = seen(at, running=1)
    for arguments, fault in [
        (["set", known.id, "--memory", "2GiB", "--jobs", "0"], "is a batch"),
        (["set", known.state.jobs[0], "--jobs", "2"], "--jobs is for a batch"),
        (["set", known.id, "--label", "jobs", "--jobs", "2"], "either an ID"),
        (["cancel", "--label", ""], "none of your jobs"),
        (["cancel"], "no job is named"),
    ]:
        done = at.command(*arguments, check=False)
        assert (done.returncode, fault in done.stderr) == (2, True), done.stderr
    assert seen(at).state.activity == "running"


def test_a_killed_batch_is_no_longer_shown(batches):
    at = batches()
    batch = at.start([gated("a")])
    seen(at, running=1)
    batch.kill()
    batch.wait()
    assert not known_batches.of_ledger(Ledger(at.folder / "ledger", {}))


def test_a_batch_is_reached_again_after_its_folder_was_removed(batches):
    at = batches()
    at.start([gated("a")])
    known = seen(at, running=1)
    shutil.rmtree(known.folder, ignore_errors=True)
    assert seen(at, running=1).id == known.id


def test_a_cancelled_batch_says_so_in_a_sentence(batches):
    at = batches()
    batch = at.start([gated("a")])
    at.command("cancel", seen(at, running=1).id)
    assert (
        "gpu-share: the batch was cancelled, and is stopping its jobs\n" in batch.communicate(timeout=120)[1]
    )


def test_resuming_a_paused_batch_says_how_to_let_it_go_on(batches):
    at = batches()
    at.start(map(gated, "ab"), "-j", "1", "--logs", "night")
    batch_id = seen(at, running=1).id
    at.command("set", batch_id, "--jobs", "0")
    second = at.start(map(gated, "ab"), "--logs", "night", "--resume")
    assert f"is paused; let it go on with `gpu-share set {batch_id[:8]} --jobs N`" in second.communicate()[1]


def test_status_shows_the_line_of_a_job_that_waits_for_room(batches):
    at = batches()
    at.start([gated("a"), "ocr atlas --token=hunter2"], "-j", "2", "--memory", "6GiB")
    seen(at, running=1, next_line="ocr atlas --token=***")
    jobs = json.loads(at.command("status", "--json").stdout)["jobs"]
    assert [job["command"] for job in jobs if job["state"] == "waiting"] == ["ocr atlas --token=***"]
