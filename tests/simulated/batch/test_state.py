import shutil

from support.paths import TESTS

SAMPLE = TESTS / "samples/batch/state_v1.jsonl"
LINES = ["echo one >> ran", "echo two >> ran", "echo one >> ran", "echo three >> ran"]


def test_the_kept_sample_of_format_1_resumes(batches):
    at = batches()
    (at.folder / "jobs.logs").mkdir()
    shutil.copy(SAMPLE, at.folder / "jobs.logs/state.jsonl")
    assert [job["outcome"] for job in at.jobs(LINES, "--resume")] == [
        "skipped",
        *["succeeded"] * 2,
        "skipped",
    ]
    assert at.read("ran") == ["two", "one"]


def test_a_forgotten_resume_loses_only_the_jobs_that_were_started_again(batches):
    at = batches()
    lines = [
        "echo one >> ran; if test -e again; then kill -INT $PPID; sleep 60; fi",
        "echo two >> ran",
        "false",
    ]
    at.run(lines, "-j", "1")
    (at.folder / "again").touch()
    assert "again with --resume" in at.run(lines, "-j", "1").stdout
    (at.folder / "again").unlink()
    done = at.run(lines, "-j", "1", "--resume")
    assert at.read("ran") == ["one", "two", "one", "one"]
    assert "skipping 1 that succeeded in an earlier run" in done.stderr
