"""Recording whole jobs on the simulated driver."""

import json
import os
import signal
import sys

import pytest

from support.ledger.site import eventually
from support.profiling.recording import by_name

HOLD = """
    import sys
    from rig import cuda
    cuda.start()
    cuda.allocate(int(sys.argv[1]))
    seen(300 + int(sys.argv[1]))
    print("holding", flush=True)
    sys.stdin.read()
"""


def test_a_workflow_gives_each_programs_peak_and_the_jobs_and_leaves_strangers_out(profiler):
    p = profiler()
    stranger = p.gpu.start(
        [sys.executable, "-c", "from rig import cuda; cuda.start(); cuda.allocate(2000); print(); input()"],
        env={"PYTHONUNBUFFERED": 1},
    )
    stranger.stdout.readline()
    p.program("layout", HOLD)
    p.program("ocr", HOLD)
    workflow = p.program(
        "workflow",
        """
        import subprocess, sys
        def start(*words):
            return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # The shell ends at once, so that this worker is an orphan.
        orphan = start("sh", "-c", 'exec 3<&0; "$0" ocr.py 200 <&3 &', sys.executable)
        together = [orphan, start(sys.executable, "ocr.py", "400")]
        [worker.stdout.readline() for worker in together]
        [worker.communicate() for worker in together]
        start(sys.executable, "layout.py", "600").communicate()
        print("the workflow's output")
        sys.exit(7)
        """,
    )
    done = p.run("--", *workflow, check=False)
    assert (done.returncode, done.stdout) == (7, "the workflow's output\n")
    rows = {line.split()[0]: line.split()[1:] for line in done.stderr.splitlines() if line}
    assert rows["layout"][:2] == ["1", "900"]
    assert rows["ocr"][:2] == ["2", "700"]
    assert rows["whole"][2] == "1,200"
    assert rows["workflow"][1] == "-"
    record = p.record()
    assert (record["version"], record["interval_ms"], record["exit_status"]) == (1, 20, 7)
    assert all(max(each["host"]["mib"]) > 4 for each in record["processes"] if each["gpu"])
    assert stranger.pid not in [each["pid"] for each in record["processes"]]


def test_all_watches_every_tenant_until_it_is_interrupted(profiler):
    p = profiler()
    tenant = p.gpu.start([*p.program("tenant", HOLD), "1000"])
    watcher = p.gpu.start(p.argv("--all"))
    tenant.stdout.readline()
    watcher.send_signal(signal.SIGINT)
    summary, _ = watcher.communicate()
    assert watcher.returncode == 0
    assert "tenant" in summary
    assert "peaked at 1,300 MiB" in summary


@pytest.mark.parametrize(
    ("target", "number", "status"),
    [("group", signal.SIGINT, 130), ("profiler", signal.SIGTERM, 143), ("command", signal.SIGKILL, 137)],
    ids=["ctrl-c", "terminated", "out-of-memory-kill"],
)
def test_the_record_survives_the_commands_end_and_no_cap_is_written_from_it(profiler, target, number, status):
    p = profiler()
    running = p.gpu.start(p.argv("--write-env", "caps.env", "--", *p.program("job", HOLD), "500"))
    running.stdout.readline()
    pids = {"group": -running.pid, "profiler": running.pid, "command": p.record()["processes"][0]["pid"]}
    os.kill(pids[target], number)
    assert running.wait() == status
    assert "may need more than these peaks" in running.stderr.read()
    assert max(p.record()["gpus"][0]["job"]["mib"]) == 800
    assert not (p.folder / "caps.env").exists()


def test_a_command_that_stops_gracefully_when_interrupted_is_not_run_again(profiler):
    p = profiler()
    graceful = "\n    import signal\n    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))" + HOLD
    running = p.gpu.start(p.argv("--verify", "--", *p.program("job", graceful), "500"))
    running.stdout.readline()
    running.terminate()
    eventually(lambda: p.record()["finished"])
    output, summary = running.communicate()
    assert (running.returncode, output, p.record()["exit_status"]) == (1, "", 0)
    assert "The command was interrupted" in summary


def test_the_record_survives_the_profilers_own_death(profiler, cli):
    p = profiler()
    running = p.gpu.start(p.argv("--", *p.program("job", HOLD), "500"))
    running.stdout.readline()
    running.kill()
    running.wait()
    summary = cli("--load", p.folder / "record.json").stdout
    assert "800 MiB" in summary
    assert "stopped before the command ended" in summary


def test_a_missing_command_exits_as_a_shell_would_and_spares_an_older_record(profiler, sample):
    p = profiler()
    (p.folder / "record.json").write_text(sample.read_text())
    done = p.run("--", "no-such-program", check=False)
    assert done.returncode == 127
    assert "no-such-program" in done.stderr
    assert (p.folder / "record.json").read_text() == sample.read_text()


def test_a_record_never_takes_the_place_of_another_kind_of_file(cli, tmp_path):
    (tmp_path / "train.py").write_text("train()\n")
    done = cli("-o", "train.py", "python", "train.py")
    assert (done.exit_code, "is not a profile record" in done.stderr) == (2, True)
    assert (tmp_path / "train.py").read_text() == "train()\n"


def test_a_configured_cap_holds_for_a_program_that_no_hook_reaches(profiler):
    p = profiler()
    fill = [sys.executable, "-S", "-c", "from rig import cuda; cuda.start(); cuda.fill(2)"]
    p.run("--", *fill, env={"GPU_SHARE_MEMORY_LIMIT": "1GiB"})
    assert p.gpu.peak() == 1024


def test_caps_that_fail_the_second_run_are_not_written(profiler):
    p = profiler()
    code = """
        import os
        from rig import cuda
        again = os.path.exists("ran")
        open("ran", "w").close()
        cuda.start()
        cuda.allocate(4000 if again else 500)
        seen(800)
    """
    done = p.run("--verify", "--write-env", "caps.env", "--", *p.program("growing", code), check=False)
    assert done.returncode == 1
    assert "do not hold" in done.stderr
    assert not (p.folder / "caps.env").exists()


def test_a_run_that_its_cap_ended_names_the_cap_and_is_recommended_more(profiler, cli):
    p = profiler()
    code = "from rig import cuda\ncuda.start()\nseen(300)\ncuda.allocate(3000)"
    done = p.run("--", *p.program("job", code), env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}, check=False)
    assert "Raise or remove GPU_SHARE_MEMORY_LIMIT (from" in done.stderr
    report = json.loads(cli("--load", p.folder / "record.json", "--json").stdout)
    assert by_name(report)["job"]["recommended_cap_mib"] == report["job"]["recommended_cap_mib"] == 3072


def test_a_record_that_cannot_be_written_is_an_error_after_the_summary(profiler):
    p = profiler()
    full = 'mkdir full; mount -t tmpfs -o size=4k none full; head -c 4096 /dev/zero >full/x; exec "$@"'
    namespace = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", full, "sh"]
    done = p.gpu.run([*namespace, *p.argv("--record", "full/record.json", "true")], check=False)
    assert (done.returncode, "whole job" in done.stderr, "The record is in" in done.stderr) == (
        1,
        True,
        False,
    )
    assert "No space left on device; make room" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("stack", "holds"), [(64, True), (1024, False)])
def test_a_lean_context_is_recommended_only_once_it_is_verified(profiler, stack, holds):
    p = profiler()
    code = f"from rig import cuda\ncuda.start()\ncuda.launch(cuda.kernel(stack={stack}))\ncuda.allocate(500)\nseen(800)"
    script = p.program("job", code)
    (p.folder / "job").symlink_to(sys.executable)  # not known to be Python, so it is left no reserve
    arguments = "--verify", "--lean-context", "--write-env", "caps.env", "--", "./job", script[1]
    done = p.run("--json", *arguments, check=False, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    report = json.loads(done.stdout)
    program, stacks = by_name(report)["job"], p.record()["gpus"][0]["stacks_mib"]
    assert program["recommended_cap_mib"] == 848
    assert 0.75 * stacks < 848 - program["lean_cap_mib"] < stacks
    assert ("LEAN_CONTEXT" in done.stdout + done.stderr) == holds
    assert report["verification"]["passed"] == (p.folder / "caps.env").exists() == holds
    assert not holds or "GPU_SHARE_LEAN_CONTEXT__JOB=true" in (p.folder / "caps.env").read_text()


@pytest.mark.parametrize("cap", [None, "4GiB"])
def test_a_peak_between_two_samples_comes_from_the_guards_count(profiler, cap):
    p = profiler()
    brief = p.program("brief", "from rig import cuda; cuda.start(); seen(300); cuda.free(cuda.allocate(900))")
    done = p.run("--json", "--interval", "300", "--", *brief, env={"GPU_SHARE_MEMORY_LIMIT": cap})
    report = json.loads(done.stdout)
    assert (report["programs"][0]["gpu_peak_mib"], report["job"]["gpu_peak_mib"]) == (1200, 1200)


def test_a_profile_that_recommends_nothing_says_why(profiler):
    assert "No program was seen to use a GPU" in profiler().run("--", "true").stderr
