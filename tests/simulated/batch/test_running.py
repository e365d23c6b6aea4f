import contextlib
import json
import os
import pty
import shlex
import socket
import sys
from pathlib import Path

import pytest

from rig import Card
from support.batch.jobs import holding, until

CARD = "echo $CUDA_VISIBLE_DEVICES"


def test_each_job_has_a_log_and_a_failure_shows_in_the_summary_and_the_status(batches):
    at = batches()
    done = at.run(["echo out; echo err >&2; cat", "exit 3 # [bold]\x1b[2J", "kill -9 $$", "no-such-program"])
    assert done.returncode == 1
    assert "line 2: exit status 3\n  exit 3 # [bold]\\x1b[2J\n" in done.stdout
    assert "line 3: killed by signal 9" in done.stdout
    assert "line 4: exit status 127" in done.stdout
    assert "1 succeeded, 3 failed" in done.stdout
    logs = sorted((at.folder / "jobs.logs").glob("*.log"))
    assert [len(logs), logs[0].read_text()] == [4, "out\nerr\n"]
    assert not list((at.folder / "ledger").glob("*.job"))


def test_a_command_outside_the_locale_runs_and_is_shown(batches):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    at = batches()
    done = at.run(["touch Straße; false"], env=ascii_only)
    assert (at.folder / "Straße").exists()
    assert "  touch Straße; false\n" in done.stdout


def test_a_list_on_stdin_runs_on_the_cpu_and_says_so_once(batches):
    at = batches()
    argv, env = [sys.executable, "-m", "gpu_share", "batch"], {**at.variables, "CUDA_VISIBLE_DEVICES": ""}
    done = at.gpu.run(argv, input="touch a\necho b\n", env=env)
    assert done.stderr.count("running on the CPU") == 1
    assert len(list(at.folder.glob("batch.logs/*.log"))) == 2
    refused = at.gpu.run(argv, input="rm a\n", env={**env, "GPU_SHARE_REQUIRE_GPU": "true"}, check=False)
    assert (refused.returncode, (at.folder / "a").exists()) == (1, True)


def test_jobs_whose_caps_sum_to_three_times_the_cards_all_find_room(batches):
    at = batches(4096, 2048)
    caps = [3072, 1024, 2048, 1024, 2048] * 2
    lines = [f"--memory {cap}MiB {holding(cap - 340, 'import time; time.sleep(0.2)')}" for cap in caps]
    jobs = at.jobs(lines, "-j", "10")
    assert [job["outcome"] for job in jobs] == ["succeeded"] * 10
    assert {job["gpu"] for job in jobs} == {at.gpu.uuid(0), at.gpu.uuid(1)}


def test_a_line_outranks_the_default_and_a_program_has_its_override(batches):
    at = batches()
    fill = holding(2, "print(302 + cuda.fill(2))")
    (at.folder / "seg").write_text(f"#!/bin/sh\n{fill}\n")
    (at.folder / "seg").chmod(0o755)
    (at.folder / ".env").write_text("GPU_SHARE_MEMORY_LIMIT__SEG=1200MiB\n")
    lines = [fill, f"--memory 3GiB {fill}", "./seg", f"GPU_SHARE_MEMORY_LIMIT=1500MiB {fill}"]
    got = [int(Path(job["log"]).read_text()) for job in at.jobs(lines, "--memory", "2GiB")]
    assert all(cap - 64 <= size <= cap for size, cap in zip(got, [2048, 3072, 1200, 1500], strict=True)), got


def test_without_memory_cards_are_dealt_in_turn_and_shared(batches):
    at = batches(8192, 4096)
    first, second = at.gpu.uuid(0), at.gpu.uuid(1)
    together = [f"{CARD}; touch {n}; {until('4')}" for n in range(5)]
    jobs = at.jobs(together, "-j", "5")
    assert [Path(job["log"]).read_text().strip() for job in jobs] == [first, second, first, second, first]
    assert [job["gpu"] for job in at.jobs([CARD] * 3, "-j", "1")] == [first, second, first]


def test_a_card_with_a_long_job_is_passed_over_while_another_is_idle(batches):
    at = batches(8192, 8192)
    jobs = at.jobs([until("end"), "true", "true", "touch end"])
    assert [job["gpu"] for job in jobs] == [at.gpu.uuid(0), *[at.gpu.uuid(1)] * 3]


def test_no_more_than_j_jobs_run_at_once(batches):
    at = batches()
    at.run(["echo 1 >> steps; sleep 0.05; echo -1 >> steps"] * 8, "-j", "2", "--memory", "1GiB")
    steps = [int(step) for step in at.read("steps")]
    assert len(steps) == 16
    assert max(sum(steps[:n]) for n in range(16)) <= 2


def test_a_batch_waits_for_memory_held_outside_it_and_says_why(batches):
    at = batches(Card(4096, others=3000))
    batch = at.start(["--memory 2GiB touch ran"])
    assert "programs without a reservation hold 3,000 MiB" in batch.stderr.readline()
    assert not (at.folder / "ran").exists()
    at.gpu.set_others(0)
    assert batch.wait(120) == 0


@pytest.mark.parametrize(
    ("line", "options", "fault"),
    [
        ("--memory 9GiB true", [], "jobs, line 2: --memory 9GiB is more than"),
        ("GPU_SHARE_MEMORY_LIMT=2G true", [], "did you mean GPU_SHARE_MEMORY_LIMIT"),
        ("true", ["--memory", ""], "--memory is empty"),
        ("true", ["--ray", "nowhere"], "write the head node's HOST:PORT"),
    ],
)
def test_bad_input_is_refused_before_any_job_runs(batches, line, options, fault):
    at = batches()
    done = at.run(["touch ran", line], *options)
    assert done.returncode == 2
    assert fault in done.stderr
    assert not (at.folder / "ran").exists()


def test_a_ray_address_where_nothing_listens_fails_at_once(batches):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = batches().run(["true"], "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert done.returncode == 1
    assert "nothing answers there" in done.stderr


def test_only_a_job_that_hit_its_own_cap_is_rerun_with_more(batches):
    at = batches(Card(8192, others=1000))
    lines = [holding(3000), "exit 1", holding(7500), holding(2, "cuda.fill()")]
    jobs = at.jobs(lines, "--memory", "1GiB", "--retry-oom")
    assert [(job["outcome"], job["attempts"], job["memory"]) for job in jobs] == [
        ("succeeded", 3, "4GiB"),
        ("failed", 1, "1GiB"),
        ("failed", 4, "7192MiB"),
        ("succeeded", 1, "1GiB"),
    ]
    assert "running it again with 2GiB" in Path(jobs[0]["log"]).read_text()


@pytest.mark.parametrize(("variable", "value"), [("MEMORY_LIMIT", "2GiB"), ("MEMORY_FRACTION", "0.25")])
def test_a_rerun_raises_whichever_limit_was_the_cap(batches, variable, value):
    (job,) = batches().jobs([holding(3000)], "--retry-oom", env={f"GPU_SHARE_{variable}": value})
    assert (job["outcome"], job["attempts"]) == ("succeeded", 2)


@pytest.mark.parametrize("plain", [{}, {"GPU_SHARE_MEMORY_LIMIT": "512MiB"}], ids=["alone", "beside a limit"])
def test_a_rerun_doubles_the_overrides_of_a_scripts_steps(batches, plain):
    at = batches()
    for name, size in (("large", 3000), ("small", 1500)):
        (at.folder / f"{name}.py").write_text(f"from rig import cuda; cuda.start(); cuda.allocate({size})")
    (at.folder / "steps.sh").write_text(f"{sys.executable} large.py && {sys.executable} small.py")
    overrides = {"GPU_SHARE_MEMORY_LIMIT__LARGE": "4GiB", "GPU_SHARE_MEMORY_LIMIT__SMALL": "1GiB"}
    (job,) = at.jobs(["sh steps.sh"], "--memory", "4GiB", "--retry-oom", env=plain | overrides)
    assert (job["outcome"], job["attempts"]) == ("succeeded", 2)


def test_without_retry_the_summary_blames_the_cap(batches):
    (job,) = batches().jobs([holding(3000)], "--memory", "1GiB")
    assert job["reason"].endswith("while holding 300 MiB, and its cap is 1,024 MiB")


def test_inside_a_reservation_jobs_draw_on_it(batches):
    at = batches()
    lines = [
        f"touch a; {until('b')}",
        f"touch b; {until('a')}",
        f"--memory 3GiB {holding(3500)}",
        "--memory 6G true",
    ]
    outer = [sys.executable, "-m", "gpu_share", "run", "--memory", "5GiB", "--"]
    done = at.gpu.run(
        [*outer, *at.argv(lines, "-j", "2", "--json", "--retry-oom")], env=at.variables, check=False
    )
    jobs = json.loads(done.stdout)["jobs"]
    assert [job["outcome"] for job in jobs] == [*["succeeded"] * 3, "failed"]
    assert jobs[2]["memory"] == "5GiB"
    assert "can never fit" in jobs[3]["reason"]


def test_a_limit_on_host_memory_binds_each_job_and_not_the_batch(batches):
    hog = shlex.join([sys.executable, "-S", "-c", "import time; held = b'x' * (400 << 20); time.sleep(120)"])
    jobs = batches().jobs([hog, "true"], env={"GPU_SHARE_HOST_MEMORY_LIMIT": "200MiB"})
    assert [job["status"] for job in jobs] == [137, 0]
    assert jobs[0]["reason"].startswith("killed for passing GPU_SHARE_HOST_MEMORY_LIMIT=200MiB")


def test_a_wrong_override_that_only_a_script_would_meet_is_named_at_the_start(batches):
    done = batches().run(["sh -c true"], "--dry-run", env={"GPU_SHARE_MEMORY_LIMIT__SEGMENT": "2048"})
    assert "will fail: GPU_SHARE_MEMORY_LIMIT__SEGMENT=2048" in done.stderr
    assert "write 2048MiB" in done.stderr


def test_a_line_or_its_program_may_have_its_own_limit_on_host_memory(batches):
    at = batches()
    hog = shlex.join([sys.executable, "-S", "-c", "import time; held = b'x' * (99 << 20); time.sleep(60)"])
    for name in ("small", "large"):
        (at.folder / name).write_text(
            f"exec {hog}" if name == "small" else 'sleep 1; cat "$_GPU_SHARE_JOB/job.json"'
        )
        (at.folder / name).chmod(0o755)
    (at.folder / ".env").write_text(
        "GPU_SHARE_HOST_MEMORY_LIMIT=1GiB\n"
        "GPU_SHARE_HOST_MEMORY_LIMIT__SMALL=64MiB\nGPU_SHARE_HOST_MEMORY_LIMIT__LARGE=2GiB\n"
    )
    jobs = at.jobs([f"GPU_SHARE_HOST_MEMORY_LIMIT=64MiB {hog}", "./small", "./large"], "-j", "3")
    assert [job["status"] for job in jobs] == [137, 137, 0]
    assert "host memory limit of 64 MiB" in Path(jobs[0]["log"]).read_text()
    assert f"[{2 << 30}," in Path(jobs[2]["log"]).read_text()


def test_a_ledger_that_cannot_be_used_ends_the_batch_with_its_message(batches):
    at = batches()
    (at.folder / "ledger").symlink_to(at.folder)
    done = at.run(["true"], "--memory", "1GiB")
    assert done.returncode == 1
    assert "symbolic link" in done.stderr
    assert "0 succeeded, 1 not started" in done.stdout


def test_a_terminal_gets_a_progress_bar(batches):
    ours, theirs = pty.openpty()
    batch = batches().start(["true", "true", "false"], stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert batch.wait(120) == 1
    assert b"3/3" in shown
    assert b"1 failed" in shown


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("2>&-", 0, "1 succeeded"),
        ("> /dev/full", 1, "cannot print the summary"),
        ("--logs \"$(printf 'caf\\351')\"", 0, "caf\\udce9"),
    ],
)
def test_trouble_with_the_output_gives_no_traceback(batches, ending, status, said):
    at = batches()
    shell = ["/bin/sh", "-c", f"{shlex.join(at.argv(['true']))} {ending}"]
    done = at.gpu.run(shell, env={**at.variables, "PYTHONIOENCODING": "utf-8"}, check=False)
    assert done.returncode == status
    assert said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_a_cap_that_is_not_enforced_is_told_once_in_one_line(batches):
    done = batches().run(["true", "true"], "--memory", "1GiB", env={"GPU_SHARE_GUARD": "off"})
    (line,) = done.stderr.splitlines()
    assert line.startswith("gpu-share: --memory 1GiB is not enforced")
