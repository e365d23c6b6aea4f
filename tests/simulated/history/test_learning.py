"""`auto`: the rule, and the ways to ask for it."""

import json
import re
import time

from gpu_share._history.queries import runs as stored_runs
from support.history.clerk import MIB, ran
from support.ledger.site import eventually

SHOW = "import gpu_share; print(gpu_share.limit() >> 20)"


def test_a_dry_run_gives_the_learned_cap_and_request(clerk):
    clerk.command("run", "--memory", "auto", "take", "1000")
    (clerk.gpu.folder / "list").write_text("take 1000\n")
    said = clerk.command("batch", "list", "--memory", "auto", "--dry-run").stdout
    assert said.endswith("learned from 1 run, which needed 1,000 MiB; its request is 1088MiB\n")


def test_the_first_run_gets_the_room_and_the_next_what_was_learned(clerk):
    clerk.gpu.set_others(1000)
    first, second = (clerk.command("run", "--memory", "auto", "take", "1000").stderr for _ in range(2))
    assert (
        first == "gpu-share: --memory auto, which chose 7128MiB: "
        "this is its first run, so it gets the most room that a card has\n"
    )
    assert second.endswith(
        "which chose 3488MiB: learned from 1 run, which needed 1,000 MiB; its request is 1088MiB\n"
    )
    assert [job["cap"] // MIB for job in clerk.jobs(2)] == [7128, 3488]
    assert "learned from 1 run" in clerk.command("history").stdout


def test_a_ceiling_bounds_the_first_run_and_all_that_is_learned(clerk):
    first = clerk.command("run", "--memory", "auto", "take", "1000", env={"GPU_SHARE_MEMORY_LIMIT": "3GiB"})
    assert "3GiB: this is its first run, so it gets the ceiling" in first.stderr
    assert "2GiB: learned from 1 run" in clerk.command("run", "--memory", "auto:2GiB", "take", "1000").stderr


def test_the_variable_alone_learns_and_a_child_keeps_the_figure(clerk):
    automatic = {"GPU_SHARE_MEMORY_LIMIT": "auto"}
    code = f"{SHOW}; import subprocess, sys; subprocess.run([sys.executable, 'child.py'])"
    clerk.write("child.py", f"{SHOW}; from rig import cuda; cuda.start(); cuda.allocate(700)")
    assert clerk.python(code, env=automatic).stdout.split() == ["8192", "8192"]
    clerk.jobs()
    assert clerk.python(code, env=automatic).stdout.split() == ["3584", "3584"]


def test_a_figure_from_a_larger_card_is_held_to_this_one(clerk):
    ran(clerk.path, "python", 20_000, 80_000)
    assert clerk.python(SHOW, env={"GPU_SHARE_JOB_LIMIT": "auto"}).stdout == "8192\n"


def test_an_override_learns_from_the_step_inside_a_job(clerk):
    automatic = {"GPU_SHARE_MEMORY_LIMIT__TAKE": "auto"}
    job = clerk.start_shell("take 500 hold; exit", "--memory", "8GiB", env=automatic)
    job.stdout.readline()
    eventually(lambda: any(entry.used for entry in clerk.records()))  # the supervisor has seen it
    job.communicate()
    done = clerk.shell("take 2000; exit", "--memory", "8GiB", env=automatic, check=False)
    assert re.search(
        "its cap is 1,792 MiB; the next run gets more.*learned from 1 run, which needed 500 MiB", done.stderr
    )


def test_auto_needs_the_history_but_survives_a_damaged_one(clerk):
    done = clerk.command("run", "--memory", "auto", "true", env={"GPU_SHARE_HISTORY": "off"}, check=False)
    assert (done.returncode, "leave the history on" in done.stderr) == (2, True)
    clerk.path.write_bytes(b"\xff" * 5000)
    assert "auto cannot learn a cap" in clerk.command("run", "--memory", "auto", "take", "1000").stderr


def batch(clerk, lines, *flags):
    clerk.write("jobs", "\n".join(lines))
    done = clerk.command("batch", "jobs", "--memory", "auto", "--json", *flags, check=False)
    return json.loads(done.stdout)["jobs"]


def test_a_batch_needs_no_sizes_and_widens_as_it_learns(clerk):
    # These two end only if they run at the same time, which the first run's cap would not allow.
    pair = ["take 500 && echo >gate", "take 500 && read _ <gate"]
    jobs = batch(clerk, ["take 500 && mkfifo gate", *pair], "-j", "2")
    assert [job["memory"] for job in jobs] == ["8GiB", "1792MiB", "1792MiB"]
    assert {job["outcome"] for job in jobs} == {"succeeded"}


def test_a_batch_reruns_a_page_that_is_larger_than_what_it_has_learned(clerk):
    jobs = batch(clerk, ["take 500", "take 2500"], "-j", "1", "--retry-oom")
    assert [(job["outcome"], job["attempts"], job["memory"]) for job in jobs] == [
        ("succeeded", 1, "8GiB"),
        ("succeeded", 2, "3584MiB"),
    ]


def test_a_page_that_fits_no_card_leaves_the_next_pages_their_small_cap(clerk):
    for _ in range(12):
        ran(clerk.path, needed=1500)
    jobs = batch(clerk, ["take 9000", "take 1500"], "-j", "1", "--retry-oom")
    assert [(job["outcome"], job["memory"]) for job in jobs] == [("failed", "8GiB"), ("succeeded", "2944MiB")]


def test_a_page_that_failed_gets_more_when_the_batch_is_resumed(clerk):
    for _ in range(12):
        ran(clerk.path, needed=1000)
    assert batch(clerk, ["take 1800"])[0]["outcome"] == "failed"
    for _ in range(30):
        ran(clerk.path, needed=1000, started=time.time())
    assert batch(clerk, ["take 1800"], "--resume")[0]["outcome"] == "succeeded"


def test_a_request_that_is_written_is_kept_and_the_cap_covers_it(clerk):
    ran(clerk.path, needed=500)
    said = clerk.command("run", "--memory", "auto", "--request", "3GiB", "take", "500").stderr
    assert said == "gpu-share: --memory auto, which chose 3GiB: learned from 1 run, which needed 500 MiB\n"


def test_a_shell_is_known_only_by_its_label_and_gets_no_override(clerk):
    for program in ("sh", "take"):
        ran(clerk.path, program, label="small")
    known = stored_runs(clerk.path, ["sh", "take"], "big")
    assert (len(known["sh"].job), len(known["take"].job)) == (0, 1)
    assert len(stored_runs(clerk.path, ["sh"], "small")["sh"].job) == 1
    clerk.command("history", "--write-env", "caps.env")
    assert re.findall(r"LIMIT__(\w+)", (clerk.gpu.folder / "caps.env").read_text()) == ["TAKE"]
