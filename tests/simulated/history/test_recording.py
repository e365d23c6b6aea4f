"""Every way of starting a job leaves one record."""

import signal
import stat
import sys

import psutil
import pytest

from gpu_share._history import queries, spool
from gpu_share._history.queries import Selection
from gpu_share._supervisor import lock
from support.history.clerk import MIB, ran
from support.job.desk import ESCAPE, STRICT
from support.ledger.site import eventually

CAPPED = {"GPU_SHARE_MEMORY_LIMIT": "2GiB"}
PYTHON_TAKES = "from rig import cuda; cuda.start(); cuda.allocate(700); "


def test_a_run_leaves_its_figures_where_only_its_owner_can_read_them(clerk):
    clerk.command("run", "--memory", "2GiB", "--label", "Łódź'; --", "take", "1000", umask=0)
    assert [stat.S_IMODE(path.stat().st_mode) for path in spool.folder_of(clerk.path).iterdir()] == [0o600]
    (job,) = clerk.jobs()
    assert job | {"id": 0, "started": 0, "run_seconds": 0, "host_peak": 0} == {
        **dict.fromkeys(("id", "started", "run_seconds", "host_peak", "status"), 0),
        **dict.fromkeys(
            ("refusals", "waits", "wakes", "waited_seconds", "parked_seconds", "held_back_seconds"), 0
        ),
        **dict.fromkeys(("peak", "needed"), 1000 * MIB),
        "program": "take",
        "label": "Łódź'; --",
        "command": "take 1000",
        "cards": [clerk.gpu.uuid()],
        "outcome": "succeeded",
        "reason": None,
        "cap": 2048 * MIB,
        "cap_source": "--memory 2GiB",
        "escapes": [],
        "log": None,
        "program_caps": {"take": 2048 * MIB},
    }
    assert job["run_seconds"] > 0
    assert stat.S_IMODE(clerk.path.stat().st_mode) == 0o600
    assert not spool.waiting(clerk.path)


@pytest.mark.parametrize("flags", [(), ("--no-reserve",)])
def test_a_job_that_its_cap_refuses_ends_with_a_line_that_names_the_cap(clerk, flags):
    done = clerk.command("run", *flags, "--memory", "2GiB", "take", "3000", check=False)
    assert done.stderr.splitlines() == [
        "CUDA error 2",
        "gpu-share: the job asked for 2,700 MiB while holding 300 MiB, and its cap is 2,048 MiB; "
        "if that is why it failed, raise --memory",
    ]
    (job,) = clerk.jobs()
    assert (done.returncode, job["outcome"], job["status"], job["refusals"]) == (1, "refused", 1, 1)


def test_the_line_names_the_override_that_refused_a_step(clerk):
    done = clerk.shell("take 1500; exit", env={"GPU_SHARE_MEMORY_LIMIT__TAKE": "1GiB"}, check=False)
    assert (
        "its cap is 1,024 MiB; if that is why it failed, raise GPU_SHARE_MEMORY_LIMIT__TAKE (from the environment)\n"
        in done.stderr
    )


def test_the_line_counts_the_other_processes_where_the_jobs_limit_refused(clerk):
    script = "mkfifo stay; take 1500 hold < stay | { exec 3> stay; read _; take 1000; }"
    limit = {"GPU_SHARE_MEMORY_LIMIT": "1800MiB"}
    done = clerk.command("run", "--memory", "2GiB", "sh", "-c", script, env=limit, check=False)
    assert done.stderr.splitlines()[-1] == (
        "gpu-share: a process asked for 700 MiB while holding 300 MiB beside 1,500 MiB in the job's other "
        "processes, and their cap is 2,048 MiB; if that is why it failed, raise --memory"
    )


def test_the_notes_give_a_refusals_source_once(clerk):
    clerk.command("run", "--memory", "2GiB", "take", "3000", check=False)
    clerk.jobs()
    notes = clerk.command("history").stdout.splitlines()[2].strip()
    assert (
        notes
        == "the job asked for 2,700 MiB while holding 300 MiB, and its cap is 2,048 MiB, set by --memory 2GiB"
    )


def test_the_cap_is_that_of_the_override_under_which_a_child_ran(clerk):
    limits = {"GPU_SHARE_MEMORY_LIMIT": "1GiB", "GPU_SHARE_MEMORY_LIMIT__TAKE": "3GiB"}
    clerk.command("run", "sh", "-c", "take 1500; exit", env=limits)
    (job,) = clerk.jobs()
    assert (job["cap"], job["cap_source"]) == (
        3072 * MIB,
        "GPU_SHARE_MEMORY_LIMIT__TAKE=3GiB (from the environment)",
    )


@pytest.mark.parametrize(
    ("ending", "outcome", "status", "reason"),
    [
        ("pass", "succeeded", 0, None),
        ("raise SystemExit(7)", "failed", 7, None),
        ("{}[0]", "failed", 1, "KeyError"),
    ],
)
def test_the_variable_alone_leaves_a_record_with_the_exit_status(clerk, ending, outcome, status, reason):
    clerk.python(PYTHON_TAKES + ending, env=CAPPED, check=False)
    (job,) = clerk.jobs()
    assert (job["outcome"], job["status"], job["reason"]) == (outcome, status, reason)
    assert (job["peak"], job["cap"], job["cards"]) == (1000 * MIB, 2048 * MIB, [clerk.gpu.uuid()])
    assert job["host_peak"] > 10 * MIB


def test_a_process_has_one_record_through_new_settings_forks_and_children(clerk):
    code = f"""
        import gpu_share, os, subprocess, sys
        gpu_share.apply(memory_limit="3GiB")
        gpu_share.apply(memory_limit="2GiB", reserve=True)
        if not os.fork():
            sys.exit(5)
        os.wait()
        subprocess.run([sys.executable, "-c", "import gpu_share; gpu_share.apply(); {PYTHON_TAKES}"], check=True)
        assert "sqlite3" not in sys.modules
    """
    clerk.python(code, env={})
    (job,) = clerk.jobs()
    assert (job["outcome"], job["cap"], job["peak"]) == ("succeeded", 2048 * MIB, 1000 * MIB)


def test_processes_that_run_together_add_up_and_those_in_turn_do_not(clerk):
    clerk.write(
        "jobs", "take 900; take 700\nmkfifo gate; take 900 hold <gate | (exec 3>gate; read _; take 700)\n"
    )
    clerk.command("batch", "jobs", "-j", "1", "--memory", "2GiB")
    assert [job["needed"] // MIB for job in clerk.jobs(2)] == [900, 1600]


@pytest.mark.parametrize("flags", [("--no-reserve", "--memory", "2GiB"), ()], ids=["unreserved", "uncapped"])
@pytest.mark.parametrize(("line", "status"), [("exit 3", 3), ("kill -SEGV $$", -signal.SIGSEGV)])
def test_a_job_without_a_reservation_is_recorded_with_its_real_status(clerk, flags, line, status):
    assert clerk.command("run", *flags, "sh", "-c", line, check=False).returncode == status
    assert [(job["outcome"], job["status"]) for job in clerk.jobs()] == [("failed", status)]


def test_a_crash_of_a_program_that_has_capped_itself_is_recorded(clerk):
    code = PYTHON_TAKES + "import os; print(os.environ['_GPU_SHARE_JOB'], flush=True); input(); os.abort()"
    job = clerk.gpu.start([sys.executable, "-c", code], env=clerk.variables | CAPPED)
    page = job.stdout.readline().strip()
    supervisor = psutil.Process(eventually(lambda: lock.holder(page)).pid)
    eventually(lambda: any("libnvidia-ml" in each.path for each in supervisor.memory_maps()))
    print(file=job.stdin, flush=True)
    eventually(lambda: not clerk.supervisors())  # the process is not reaped before that
    assert [(each["outcome"], each["status"]) for each in clerk.jobs()] == [("failed", -signal.SIGABRT)]


def test_a_waiter_that_is_told_to_end_is_recorded_as_not_started(clerk):
    clerk.hold("6GiB")
    waiter = clerk.queue("6GiB")
    waiter.terminate()
    assert waiter.wait() == -signal.SIGTERM
    (job,) = [each for each in queries.jobs(clerk.path, Selection(), None) if each["outcome"] != "running"]
    assert (job["outcome"], job["reason"]) == ("not-started", "its wait was ended by SIGTERM")


def test_a_job_killed_with_its_launcher_and_its_supervisor_is_lost_and_keeps_its_peak(clerk):
    job = clerk.hold("2GiB", uses=1000)
    assert [each["outcome"] for each in queries.jobs(clerk.path, Selection(), None)] == ["running"]
    clerk.kill_with_its_supervisor(job)
    assert [(each["outcome"], each["peak"]) for each in clerk.jobs()] == [("lost", 1000 * MIB)]


@pytest.mark.parametrize("outcome", ["succeeded", "lost"])
def test_a_save_on_the_way_does_not_settle_the_outcome(clerk, outcome):
    job = clerk.start("--memory", "2GiB", "take", "1000", "hold")
    job.stdout.readline()
    (saved,) = spool.folder_of(clerk.path).iterdir()
    eventually(lambda: f'"peak":{1000 * MIB}' in saved.read_text())
    clerk.kill_with_its_supervisor(job) if outcome == "lost" else job.communicate()
    assert [each["outcome"] for each in clerk.jobs()] == [outcome]


def test_waits_timeouts_and_signals_are_told_apart(clerk):
    first = clerk.hold("6GiB")
    clerk.command("run", "--memory", "6GiB", "--no-wait", "true", check=False)
    second = clerk.queue("6GiB")
    first.send_signal(signal.SIGTERM)
    second.communicate()
    interrupted, refused, waited = clerk.jobs(3)
    assert (interrupted["outcome"], interrupted["status"], interrupted["waits"]) == ("interrupted", -15, 0)
    assert refused["outcome"] == "not-started"
    assert "no room for 6,144 MiB" in refused["reason"]
    assert (waited["outcome"], waited["waits"]) == ("succeeded", 1)
    assert waited["waited_seconds"] > 0


def test_a_process_that_outlives_the_launcher_keeps_the_record_open(clerk):
    clerk.shell("mkfifo gate; (read _ <gate; take 1200) >/dev/null 2>&1 &")
    assert queries.jobs(clerk.path, Selection(), None)[0]["outcome"] == "running"
    (clerk.gpu.folder / "gate").write_text("\n")
    assert [(job["outcome"], job["peak"]) for job in clerk.jobs()] == [("succeeded", 1200 * MIB)]


def test_an_escape_is_on_record(clerk):
    clerk.start_shell(ESCAPE, env=STRICT).wait()
    (job,) = clerk.jobs()
    assert job["outcome"] == "stopped"
    assert "without the guard" in job["escapes"][0]


def test_profile_and_an_uncapped_run_leave_records(clerk):
    clerk.command("profile", "take", "1000", "hold", env=CAPPED, input="")
    clerk.command("run", "true")
    assert [(job["program"], job["outcome"]) for job in clerk.jobs(2)] == [
        ("take", "succeeded"),
        ("true", "succeeded"),
    ]


def test_a_full_disk_fails_no_job(clerk):
    script = 'mkdir full; mount -t tmpfs -o size=4k none full; head -c 4096 /dev/zero >full/x; exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", script, "sh"]
    job = clerk.start(
        "--memory", "2GiB", "take", "1000", prefix=prefix, env={"GPU_SHARE_HISTORY": "full/h.db"}
    )
    assert "not recorded" in job.communicate()[1]
    assert job.returncode == 0


def test_off_leaves_nothing_and_the_default_is_in_the_users_state_folder(clerk):
    state = clerk.gpu.folder / "state"
    argv = [sys.executable, "-m", "gpu_share", "run", "--memory", "1GiB", "true"]
    clerk.gpu.run(argv, env=clerk.variables | {"GPU_SHARE_HISTORY": "off", "XDG_STATE_HOME": state})
    assert not state.exists()
    clerk.gpu.run(argv, env=clerk.variables | {"GPU_SHARE_HISTORY": None, "XDG_STATE_HOME": state})
    assert eventually(lambda: queries.jobs(state / "gpu-share/history.db", Selection(), None))


def test_a_wait_at_the_start_of_cuda_is_on_the_one_record(clerk):
    first = clerk.hold("7GiB")
    variables = clerk.variables | CAPPED | {"GPU_SHARE_RESERVE": "true"}
    second = clerk.gpu.start([sys.executable, "-c", PYTHON_TAKES], env=variables)
    eventually(lambda: len(clerk.records()) == 2)
    first.communicate()
    second.communicate()
    _, job = clerk.jobs(2)
    assert (job["outcome"], job["waits"], job["peak"], job["cap"]) == ("succeeded", 1, 1000 * MIB, 2048 * MIB)
    assert job["waited_seconds"] > 0


def test_a_written_cap_never_exceeds_the_card(clerk):
    ran(clerk.path, needed=7800)
    clerk.command("history", "--write-env", ".env")
    assert (clerk.gpu.folder / ".env").read_text().split() == [
        "GPU_SHARE_MEMORY_LIMIT__TAKE=8192MiB",
        "GPU_SHARE_MEMORY_REQUEST__TAKE=8192MiB",
    ]


def test_a_request_that_succeeds_once_a_cache_is_freed_was_not_refused(clerk):
    code = """if True:
        from rig import cuda
        cuda.start()
        cache = cuda.allocate(1000)
        try:
            cuda.allocate(1200)
        except cuda.OutOfMemoryError:
            cuda.free(cache)
        cuda.allocate(1200)
        raise SystemExit(3)
    """
    done = clerk.command("run", "--memory", "2GiB", sys.executable, "-c", code, check=False)
    (job,) = clerk.jobs()
    assert (job["outcome"], job["refusals"], done.stderr) == ("failed", 0, "")


def test_an_allocators_failed_retries_count_as_one_refusal(clerk):
    code = """if True:
        import contextlib
        from rig import cuda
        cuda.start()
        for _ in range(3):
            with contextlib.suppress(cuda.OutOfMemoryError):
                cuda.allocate(3000)
    """
    clerk.command("run", "--memory", "2GiB", sys.executable, "-c", code)
    assert clerk.jobs()[0]["refusals"] == 1


def test_the_record_and_the_batch_name_the_limit_that_refused(clerk):
    clerk.write("jobs", "take 1500")
    lower = {"GPU_SHARE_MEMORY_LIMIT__TAKE": "1GiB"}
    done = clerk.command("batch", "jobs", "--memory", "4GiB", "--json", env=lower, check=False)
    for text in (done.stdout, clerk.jobs()[0]["reason"]):
        assert "1,024 MiB" in text
        assert "GPU_SHARE_MEMORY_LIMIT__TAKE" in text


@pytest.mark.parametrize(
    ("program", "env", "reason"),
    [
        ("nonesuch", {}, "command not found"),
        ("take", {"CUDA_VISIBLE_DEVICES": "", "GPU_SHARE_REQUIRE_GPU": "true"}, "GPU"),
    ],
)
def test_a_job_that_fails_before_it_queues_is_recorded(clerk, program, env, reason):
    assert clerk.command("run", "--memory", "1GiB", program, env=env, check=False).returncode
    (job,) = clerk.jobs()
    assert (job["outcome"], reason in job["reason"]) == ("not-started", True)


def test_a_job_that_its_ram_limit_kills_is_recorded_with_that(clerk):
    code = "import time; kept = b'1' * (300 << 20); time.sleep(30)"
    clerk.command("run", "--host-memory", "80MiB", sys.executable, "-c", code, check=False)
    assert "--host-memory 80MiB" in clerk.jobs()[0]["reason"]


def test_the_need_of_a_guarded_job_without_a_cap_includes_its_context(clerk):
    job = clerk.start("--priority", "1", "take", "1000", "hold")
    job.stdout.readline()
    eventually(lambda: [each["peak"] for each in queries.jobs(clerk.path, Selection(), None)] == [1000 * MIB])
    job.communicate()
    assert clerk.jobs()[0]["needed"] == 1000 * MIB
