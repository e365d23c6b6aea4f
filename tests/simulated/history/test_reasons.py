"""A failed job says why it failed: when it ends, and in the history."""

import json
import shlex
import sys

import pytest

from support.history.clerk import MIB
from support.ledger.site import GPU_SHARE, eventually

# Takes all but 692 MiB of the card.
CROWD = """
import sys
from rig import cuda
cuda.start()
cuda.allocate(7200)
print("full", flush=True)
sys.stdin.read()
"""
FULL = "the card was full when the job asked for 1,200 MiB, with only 392 MiB free"
REFUSED = (
    "the job asked for 3,000 MiB while holding 300 MiB, and its cap is 2,048 MiB, "
    "set by GPU_SHARE_MEMORY_LIMIT=2GiB (from the environment)"
)
OVERRIDES = {"GPU_SHARE_MEMORY_LIMIT__TAKE": "1GiB", "GPU_SHARE_MEMORY_LIMIT__OTHER": "2GiB"}


def crowd(clerk):
    stranger = clerk.gpu.start([sys.executable, "-c", CROWD])
    assert stranger.stdout.readline() == "full\n"


def run_python(clerk, code):
    arguments = ("run", "--no-reserve", "--memory", "2GiB", sys.executable, "-c")
    return clerk.command(*arguments, f"from rig import cuda; cuda.start()\n{code}", check=False)


def test_run_says_that_the_card_was_full(clerk):
    crowd(clerk)
    done = clerk.command("run", "--no-reserve", "--memory", "2GiB", "take", "1500", check=False)
    assert f"gpu-share: {FULL};" in done.stderr
    assert [(job["outcome"], job["reason"]) for job in clerk.jobs()] == [("failed", FULL)]


@pytest.mark.parametrize(
    ("size", "end", "outcome", "reason"),
    [
        (1200, "exit(1)", "failed", FULL),
        (1200, "raise KeyError", "failed", f"KeyError; {FULL}"),
        (1200, "exit(0)", "succeeded", None),
        (3000, "exit(1)", "refused", REFUSED),
    ],
)
def test_a_program_that_has_capped_itself_has_its_reason_too(clerk, size, end, outcome, reason):
    crowd(clerk)
    code = f"from rig import cuda; cuda.start()\ntry: cuda.allocate({size})\nexcept Exception: {end}"
    clerk.gpu.python(code, env=clerk.variables | {"GPU_SHARE_MEMORY_LIMIT": "2GiB"}, check=False)
    assert [(job["outcome"], job["reason"]) for job in clerk.jobs()] == [(outcome, reason)]


def test_a_job_that_was_killed_for_its_ram_shows_what_it_had(clerk):
    hog = shlex.join([sys.executable, "-S", "-c", "import time; held = b'x' * (400 << 20); time.sleep(120)"])
    (clerk.gpu.folder / "list").write_text(f"{hog}; true\n")
    clerk.command("batch", "list", env={"GPU_SHARE_HOST_MEMORY_LIMIT": "200MiB"}, check=False)
    (job,) = clerk.jobs()
    assert job["host_peak"] >= 200 * MIB


def test_a_card_without_room_for_a_context_is_full(clerk):
    crowd(clerk)
    clerk.gpu.start([sys.executable, "-c", CROWD.replace("7200", "300")]).stdout.readline()
    assert "the card was full when the job asked for memory" in run_python(clerk, "").stderr


def test_a_batch_says_that_the_card_was_full(clerk):
    (clerk.gpu.folder / "list").write_text(
        "touch started; while ! test -e crowded; do sleep 0.05; done; take 1500\n"
    )
    batch = clerk.gpu.start([*GPU_SHARE, "batch", "list", "--memory", "2GiB"], env=clerk.variables)
    eventually((clerk.gpu.folder / "started").exists)
    crowd(clerk)
    (clerk.gpu.folder / "crowded").touch()
    assert f"line 1 failed: exit status 1; {FULL}" in batch.communicate()[1]


def test_a_full_card_is_no_reason_once_a_retry_has_succeeded(clerk):
    crowd(clerk)
    code = "cache = cuda.allocate(300)\ntry: cuda.allocate(200)\nexcept Exception: cuda.free(cache)\n"
    assert run_python(clerk, f"{code}cuda.allocate(200); exit(3)").stderr == ""


@pytest.mark.parametrize(("sizes", "outcome"), [((1200, 3000), "refused"), ((3000, 1200), "failed")])
def test_of_a_full_card_and_a_refusal_the_later_is_the_reason(clerk, sizes, outcome):
    crowd(clerk)
    run_python(clerk, "try: cuda.allocate({})\nexcept Exception: cuda.allocate({})".format(*sizes))
    (job,) = clerk.jobs()
    assert (job["outcome"], job["reason"] == FULL) == (outcome, outcome == "failed")


def test_a_failed_line_of_a_batch_has_its_reason_and_its_log_in_the_history(clerk):
    (clerk.gpu.folder / "list").write_text("krakn page\n")
    (line,) = json.loads(clerk.command("batch", "list", "--json", check=False).stdout)["jobs"]
    assert line["reason"] == "exit status 127; a command was not found"
    assert clerk.jobs()[0]["log"] == line["log"]
    notes = clerk.command("history").stdout.splitlines()[2:]
    assert notes == ["    a command was not found", f"    log: {line['log']}"]


def test_a_line_that_has_crashed_is_said_to_have(clerk):
    (clerk.gpu.folder / "list").write_text("ulimit -c 0; sh -c 'kill -SEGV $$'; exit $?\n")
    (line,) = json.loads(clerk.command("batch", "list", "--json", check=False).stdout)["jobs"]
    assert line["reason"].startswith("exit status 139")
    assert line["reason"].endswith("; a command crashed with a segmentation fault")
    assert clerk.jobs()[0]["reason"] == "a command crashed with a segmentation fault"


def test_the_history_tells_a_programs_cap_from_its_jobs(clerk):
    clerk.command("run", "--memory", "4GiB", "sh", "-c", "take 1500; exit", env=OVERRIDES, check=False)
    assert clerk.jobs()[0]["program_caps"] == {"take": 1024 * MIB}
    reason, caps = clerk.command("history").stdout.splitlines()[2:]
    assert reason.startswith("    a process asked for 1,200 MiB")
    assert reason.endswith("set by GPU_SHARE_MEMORY_LIMIT__TAKE=1GiB (from the environment)")
    assert caps == "    each program's cap: take 1,024 MiB"


@pytest.mark.parametrize(("key", "is_named"), [("TAKES", True), ("TAKE", False), ("OTHER", False)])
def test_a_refusal_names_an_override_that_nearly_matches_the_program(clerk, key, is_named):
    env = {"GPU_SHARE_MEMORY_LIMIT": "1GiB", f"GPU_SHARE_MEMORY_LIMIT__{key}": "2GiB"}
    done = clerk.command("run", "sh", "-c", "take 3000; exit", env=env, check=False)
    (job,) = clerk.jobs()
    assert job["outcome"] == "refused"
    hint = f"no override is for TAKE, but one is for {key}"
    assert (hint in done.stderr, hint in job["reason"]) == (is_named, is_named)


def test_a_shell_script_is_labelled_by_its_name(clerk):
    (clerk.gpu.folder / "workflow.sh").write_text("true")
    clerk.command("run", "--memory", "1GiB", "sh", "-e", "./workflow.sh", "books/atlas")
    assert clerk.jobs()[0]["label"] == "workflow.sh"
