"""Jobs that more memory or more time would not help."""

from support.batch.jobs import holding
from support.ledger.site import Site, eventually


def test_retrying_stops_at_a_limit_that_the_batch_does_not_raise(batches):
    at = batches()
    (at.folder / "job.sh").write_text(f"export GPU_SHARE_MEMORY_LIMIT=1GiB\n{holding(1500)}")
    (job,) = at.jobs(["sh job.sh"], "--memory", "2GiB", "--retry-oom")
    assert job["attempts"] == 2
    assert "a limit inside the job; it is not run again" in job["reason"]


def test_reserve_timeout_and_priority_reach_a_batchs_jobs(batches):
    at = batches()
    site = Site(at.gpu)
    site.hold("4GiB")
    lines = ["--memory 6GiB true", "sleep 0.5", "true"]
    jobs = at.jobs(lines, "--memory", "3GiB", env={"GPU_SHARE_RESERVE_TIMEOUT": "0.2"})
    assert [job["outcome"] for job in jobs] == ["failed", "succeeded", "succeeded"]
    assert jobs[0]["reason"].startswith("no room after 0.2 s")
    at.start(["--memory 6GiB true"], "--priority", "7", "--label", "night")
    (waiting,) = eventually(lambda: [record for record in site.records() if not record.held])
    assert (waiting.priority, waiting.label) == (7, "night")
