"""--retries, --fail-fast, --time-limit and --dry-run."""

import json

import pytest

from gpu_share._ledger import Ledger
from gpu_share._sizes import GIB
from support.batch.jobs import await_file, holding, until

FOREVER = until("never")


def outcomes(jobs):
    return [(job["outcome"], job["attempts"]) for job in jobs]


def test_a_failed_job_is_retried_until_it_succeeds_or_has_no_retries_left(batches):
    lines = ["true", "test -e tried || { touch tried; exit 3; }", "exit 4"]
    jobs = batches().jobs(lines, "--retries", "2")
    assert outcomes(jobs) == [("succeeded", 1), ("succeeded", 2), ("failed", 3)]


def test_a_job_that_somebody_has_asked_to_end_is_not_retried(batches):
    assert outcomes(batches().jobs(["kill $$"], "--retries", "2")) == [("failed", 1)]


def test_reruns_with_more_memory_use_up_no_retry(batches):
    line = f"{holding(1200)} && {{ test -e tried || {{ touch tried; exit 3; }}; }}"
    (job,) = batches().jobs([line], "--memory", "1GiB", "--retry-oom", "--retries", "1")
    assert (job["outcome"], job["attempts"], job["memory"]) == ("succeeded", 3, "2GiB")


def test_fail_fast_lets_running_jobs_finish_but_starts_no_more(batches):
    lines = ["until grep -q '\"status\": 3' jobs.logs/state.jsonl; do sleep 0.02; done", "exit 3", "true"]
    jobs = batches().jobs(lines, "-j", "2", "--fail-fast")
    assert outcomes(jobs) == [("succeeded", 1), ("failed", 1), ("not_started", 0)]


def test_fail_fast_waits_for_the_last_retry(batches):
    lines = ["test -e tried || { touch tried; exit 3; }", "true"]
    jobs = batches().jobs(lines, "-j", "1", "--fail-fast", "--retries", "1")
    assert outcomes(jobs) == [("succeeded", 2), ("succeeded", 1)]


def test_after_failing_fast_the_next_job_leaves_the_queue(batches):
    at = batches()
    queue = "test $(ls ledger | grep -c job) = {}"
    lines = [
        f"--memory 5GiB {until('failing')}; until {queue.format(1)}; do sleep 0.02; done",
        f"--memory 1GiB until {queue.format(3)}; do sleep 0.02; done; touch failing; exit 3",
        "--memory 5GiB true",
    ]
    jobs = at.jobs(lines, "-j", "3", "--fail-fast", "--time-limit", "100")
    assert [job["outcome"] for job in jobs] == ["succeeded", "failed", "not_started"]


def test_a_job_past_its_time_limit_fails_even_if_it_exits_with_0(batches):
    (job,) = batches().jobs([f"trap 'exit 0' TERM; {FOREVER}"], "--time-limit", "1s")
    assert (job["outcome"], job["status"], job["reason"]) == (
        "failed",
        124,
        "ran longer than --time-limit 1s",
    )


def test_the_setting_limits_each_job_and_not_the_batch(batches):
    jobs = batches().jobs([FOREVER, FOREVER, FOREVER], "-j1", env={"GPU_SHARE_TIME_LIMIT": "0.5s"})
    assert [job["status"] for job in jobs] == [124] * 3


def test_a_retry_waits_until_the_stopped_attempt_has_saved_its_work(batches):
    at = batches()
    (at.folder / "job.sh").write_text(
        f"trap 'sleep 1; echo saved >> told; exit' TERM; echo started >> told; {FOREVER}"
    )
    at.run(["sh job.sh; true"], "--time-limit", "2s", "--retries", "1")
    assert at.read("told") == ["started", "saved", "started", "saved"]


def test_a_cancelled_job_is_not_retried(batches):
    at = batches()
    batch = at.start([f"trap 'exit 3' TERM; touch up; {FOREVER}"], "--memory=1GiB", "--retries=1", "--json")
    await_file(at.folder / "up")
    (entry,) = Ledger(at.folder / "ledger", {}).entries()
    at.command("cancel", entry.name[:16])
    assert outcomes(json.loads(batch.communicate(timeout=120)[0])["jobs"]) == [("failed", 1)]


def test_a_dry_run_gives_each_lines_cap_with_its_source(batches):
    at = batches()
    (at.folder / ".env").write_text("GPU_SHARE_MEMORY_LIMIT__OCR=2GiB\n")
    own, overridden, uncapped = at.jobs(["--memory 3GiB train", "ocr --token hush", "convert"], "--dry-run")
    assert (own["caps"], own["reason"]) == ([3 * GIB], "the line's --memory 3GiB")
    assert (overridden["caps"], overridden["command"]) == ([2 * GIB], "ocr --token ***")
    assert overridden["reason"] == f"GPU_SHARE_MEMORY_LIMIT__OCR=2GiB (from {at.folder}/.env, line 1)"
    assert (uncapped["caps"], uncapped["reason"]) == ([], "no limit is set for convert")


def test_a_dry_run_explains_auto(batches):
    (job,) = batches().jobs(["ocr"], "--dry-run", "--memory", "auto:4GiB")
    assert job["caps"] == [4 * GIB]
    assert "the ceiling" in job["reason"]


def test_a_dry_run_starts_nothing(batches):
    at = batches()
    done = at.run(["touch ran"], "--dry-run", "--memory", "1GiB")
    assert done.returncode == 0
    assert done.stdout.splitlines()[1].split() == ["1", "1,024", "touch", "ran", "--memory", "1GiB"]
    assert not {"ran", "jobs.logs"} & {path.name for path in at.folder.iterdir()}


@pytest.mark.parametrize(("options", "skipped"), [(["--resume"], [True, False]), ([], [False, False])])
def test_a_dry_run_shows_what_would_be_skipped_without_changing_the_state(batches, options, skipped):
    at, lines = batches(), ["true", "false"]
    at.run(lines)
    state = at.read("jobs.logs/state.jsonl")
    assert [job["skipped"] for job in at.jobs(lines, "--dry-run", *options)] == skipped
    assert at.read("jobs.logs/state.jsonl") == state
