"""Recording whole jobs on the simulated driver."""

import json
import os
import signal
import sys

import pytest

from ledger.site import eventually

HOLD = """
    import sys
    from rig import cuda
    cuda.start()
    cuda.allocate(int(sys.argv[1]))
    seen(300 + int(sys.argv[1]))
    print("holding", flush=True)
    sys.stdin.read()
"""


def by_name(report):
    return {program["name"]: program for program in report["programs"]}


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
    assert "lower bounds" in running.stderr.read()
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


@pytest.mark.parametrize("nvml", ["foreign", "unlisted", "unsized"])
@pytest.mark.framework
def test_without_per_process_figures_the_cards_total_is_shown_and_never_zero(profiler, nvml):
    p = profiler(nvml=nvml)
    code = """
        import json, time
        from rig import cuda
        cuda.start()
        cuda.allocate(500)
        seen()
        while 800 not in json.load(open("record.json"))["gpus"][0]["used"]["mib"]:
            time.sleep(0.05)
    """
    summary = p.run("--plot", "plot.svg", "--", *p.program("job", code)).stderr
    assert "no per-process figure" in summary
    assert "whole card peaked at 800 MiB" in summary
    assert summary.splitlines()[1].split()[:3] == ["job", "1", "unknown"]
    assert " 0 MiB" not in summary
    assert "whole card" in (p.folder / "plot.svg").read_text()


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


@pytest.mark.framework
def test_pytorchs_cap_comes_from_what_was_live_not_from_its_cache(profiler):
    p = profiler()
    (p.folder / "caps.env").write_text("# mine\nOTHER=1\n")
    code = """
        import torch
        assert not torch.cuda.is_initialized()
        for mib in (600, 700, 800, 900, 1000):  # none fits in an earlier one's cached block
            torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        seen(4300)
    """
    report = p.report(
        "--verify", "--write-env", "caps.env", "--", *p.program("my-ocr", code), framework="torch"
    )
    program = by_name(report)["my-ocr"]
    overhead = p.record()["gpus"][0]["overhead_mib"]
    cap = program["recommended_cap_mib"]
    assert (program["gpu_peak_mib"], program["needed_mib"], program["basis"]) == (4300, 1000, "allocator")
    assert 1000 + overhead <= cap <= 1.2 * (1000 + overhead)
    assert report["verification"]["passed"]
    second_run = p.gpu.events("book")[-1].pid
    assert second_run != p.record()["processes"][0]["pid"]
    assert 1300 <= p.gpu.process_peak(second_run) <= cap
    assert (
        p.folder / "caps.env"
    ).read_text() == f"# mine\nOTHER=1\nGPU_SHARE_MEMORY_LIMIT__MY_OCR={cap}MiB\n"


@pytest.mark.framework
def test_tensorflows_cap_comes_from_its_live_bytes_not_from_its_block_and_it_stays_configurable(profiler):
    p = profiler()
    code = """
        import time
        import tensorflow as tf
        [gpu] = tf.config.list_physical_devices("GPU")
        time.sleep(0.2)  # time for a careless reader to initialise the devices
        tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(6000)])
        [tf.raw_ops.Empty(shape=[600, 1 << 18], dtype=tf.float32) for _ in range(2)]
        seen(6300)
    """
    arguments = "--write-env", "caps.env", "--", *p.program("segment", code)
    report = p.report(*arguments, framework="tensorflow", env={"GPU_SHARE_ALLOW_GROWTH": "false"})
    program = by_name(report)["segment"]
    assert program["gpu_peak_mib"] == 6300
    assert 1200 <= program["needed_mib"] <= 1202
    assert program["recommended_cap_mib"] < 2500
    assert "GPU_SHARE_ALLOW_GROWTH__SEGMENT=false\n" in (p.folder / "caps.env").read_text()
    [allocator] = p.record()["processes"][0]["allocators"]
    assert allocator["framework"] == "tensorflow"
    assert allocator["live"]["mib"][-1] < allocator["peak"]["mib"][-1]


@pytest.mark.framework
def test_jaxs_cap_comes_from_its_live_bytes_not_from_what_it_preallocates(profiler):
    p = profiler()
    code = """
        import jax, numpy
        from rig import wheels
        wheels.connect("jax")
        [jax.device_put(numpy.zeros(70 << 20, "uint8")).block_until_ready() for _ in range(2)]
        seen(300 + 6144)
    """
    report = p.report("--verify", "--", *p.program("model", code), env={"GPU_SHARE_ALLOW_GROWTH": "false"})
    program = by_name(report)["model"]
    assert program["gpu_peak_mib"] == 300 + 6144
    assert 140 <= program["needed_mib"] <= 142
    assert program["recommended_cap_mib"] < 1100
    assert report["verification"]["passed"]


@pytest.mark.framework
def test_tensors_are_analysed_in_forked_workers_and_after_an_error(profiler):
    p = profiler()
    code = """
        import multiprocessing, torch
        def work(mib):
            kept = torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
            kept[:1].cpu()
            torch.empty(100 << 20, dtype=torch.uint8, device="cuda")[:1].cpu()
        worker = multiprocessing.get_context("fork").Process(target=work, args=(64,))
        worker.start()
        worker.join()
        work(32)
        torch.empty(1 << 40, device="cuda")
    """
    done = p.run("--tensors", "--", *p.program("job", code), framework="torch", check=False)
    assert done.returncode == 1
    assert "OutOfMemoryError" in done.stderr
    assert "64.0 MiB kept after its last use" in done.stderr
    results = [result for process in p.record()["processes"] for result in process["tensors"]]
    assert [(r["device"], r["findings"][0]["peak_drop"] >> 20) for r in results] == [
        ("cuda:0", 32),
        ("cuda:0", 64),
    ]
    assert results[0]["findings"][0]["allocated_at"].endswith("job.py:5")


def test_a_run_that_its_cap_ended_names_the_cap_and_is_recommended_more(profiler, cli):
    p = profiler()
    code = "from rig import cuda\ncuda.start()\nseen(300)\ncuda.allocate(3000)"
    done = p.run("--", *p.program("job", code), env={"GPU_SHARE_MEMORY_LIMIT": "2GiB"}, check=False)
    assert "Raise or lift GPU_SHARE_MEMORY_LIMIT=2GiB" in done.stderr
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
def test_what_a_lean_context_would_save_is_reported_and_put_to_the_test(profiler, stack, holds):
    p = profiler()
    code = f"from rig import cuda\ncuda.start()\ncuda.launch(cuda.kernel(stack={stack}))\ncuda.allocate(500)\nseen(800)"
    script = p.program("job", code)
    (p.folder / "job").symlink_to(sys.executable)  # not known to be Python, so it is left no reserve
    arguments = "--verify", "--lean-context", "--write-env", "caps.env", "--", "./job", script[1]
    report = p.report(*arguments, check=False, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    program, stacks = by_name(report)["job"], p.record()["gpus"][0]["stacks_mib"]
    assert program["recommended_cap_mib"] == 848
    assert 0.75 * stacks < 848 - program["lean_cap_mib"] < stacks
    assert any("LEAN_CONTEXT=true would save" in note for note in report["notes"])
    assert report["verification"]["passed"] == (p.folder / "caps.env").exists() == holds
    assert not holds or "GPU_SHARE_LEAN_CONTEXT__JOB=true" in (p.folder / "caps.env").read_text()
