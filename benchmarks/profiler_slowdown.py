"""How much the timeline and --tensors slow ResNet-50 training at batch 64. Needs a GPU and torchvision.

Three copies of the job take turns, so that drift falls on all alike. While one runs the others are stopped,
their profilers too. Start-up and the analysis at exit are not in the ratios; the latter is shown apart.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS, STEPS = 5, 12
JOB = [sys.executable, str(Path(__file__).with_name("profiler_workloads.py")), "resnet"]


def start(command: list[str]) -> "subprocess.Popen[str]":
    job = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    )
    print(3, file=job.stdin, flush=True)
    return job


def answer_and_stop(job: "subprocess.Popen[str]") -> float:
    assert job.stdout is not None
    seconds = float(job.stdout.readline())
    os.killpg(job.pid, signal.SIGSTOP)
    return seconds


def turn(job: "subprocess.Popen[str]") -> float:
    os.killpg(job.pid, signal.SIGCONT)
    print(STEPS, file=job.stdin, flush=True)
    return answer_and_stop(job) / STEPS


def finish(job: "subprocess.Popen[str]") -> float:
    started = time.perf_counter()
    os.killpg(job.pid, signal.SIGCONT)
    job.communicate()
    return time.perf_counter() - started


def main(folder: str) -> None:
    profile = [sys.executable, "-m", "gpu_share", "profile", "--record"]
    jobs = {
        "bare": start(JOB),
        "timeline": start([*profile, f"{folder}/timeline.json", "--", *JOB]),
        "--tensors": start([*profile, f"{folder}/tensors.json", "--tensors", "--", *JOB]),
    }
    try:
        for job in jobs.values():
            answer_and_stop(job)
        rounds = [{name: turn(job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    finally:
        endings = {name: finish(job) for name, job in jobs.items()}
    for name in jobs:
        ratios = sorted(each[name] / each["bare"] for each in rounds)
        print(
            f"{name:10} {statistics.median(each[name] for each in rounds) * 1000:6.1f} ms a step, "
            f"{statistics.median(ratios):.3f}x ({ratios[0]:.3f} to {ratios[-1]:.3f}), "
            f"{endings[name]:.1f} s to end"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
