"""What watching over jobs costs, on the simulated driver.

    python benchmarks/supervision.py [--seconds 20]

First the CPU of all the processes of a job that rests, under `run` and under the variable alone. Then that of a
batch with 8 and with 80 jobs that hold memory and wait.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "tests"))

import psutil

from rig import Machine, build

GPU_SHARE = [sys.executable, "-m", "gpu_share"]
HOLD = "from rig import cuda; cuda.start(); cuda.allocate(200); print(flush=True); input()"


def share_of_a_core(processes: list[psutil.Process], seconds: float) -> list[float]:
    """In percent, from the scheduler's nanoseconds: its ticks are too coarse."""

    def spent(process: psutil.Process) -> int:
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before = list(map(spent, processes))
    time.sleep(seconds)
    return [(spent(process) - then) / seconds / 1e7 for process, then in zip(processes, before, strict=True)]


def processes_of(gpu: Machine) -> list[psutil.Process]:
    """Helpers are nobody's children, so they are known by the machine that they are on."""
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("SIMULATED_GPU") == str(gpu.folder)]


def idle(name: str, prefix: list[str], variables: dict[str, str], seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder, Machine(folder) as gpu:
        settings = {
            "STATE_DIR": "ledger",
            "HISTORY": "history.db",
            "IDLE": "park",
            "IDLE_AFTER": "1s",
            **variables,
        }
        job = gpu.start(
            [*prefix, sys.executable, "-c", HOLD], env={f"GPU_SHARE_{k}": v for k, v in settings.items()}
        )
        assert job.stdout
        job.stdout.readline()
        time.sleep(6)
        processes = processes_of(gpu)
        shares = share_of_a_core(processes, seconds)
        parts = ", ".join(f"{each.name()} {share:.3f}" for each, share in zip(processes, shares, strict=True))
        print(f"an idle job {name}: {sum(shares):.3f}% of a core (target: under 0.2): {parts}")
        job.communicate("\n")


def batch(width: int, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder, Machine(folder, [81920]) as gpu:
        (gpu.folder / "jobs").write_text(f"sleep 9999 | {build.program('fill')} libcuda.so.1 hold\n" * width)
        argv = [*GPU_SHARE, "batch", "jobs", "-j", str(width), "--memory", "512MiB"]
        launcher = gpu.start(argv, env={"GPU_SHARE_STATE_DIR": "ledger", "GPU_SHARE_HISTORY": "history.db"})
        while gpu.used() < width * 492:
            time.sleep(0.1)
        time.sleep(3)
        (share,) = share_of_a_core([psutil.Process(launcher.pid)], seconds)
        launcher.terminate()
        launcher.wait()
    print(f"batch -j {width}: {share:.2f}% of a core")
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    idle("under run", [*GPU_SHARE, "run", "--memory", "2GiB"], {}, seconds)
    idle("under the variable alone", [], {"MEMORY_LIMIT": "2GiB", "RESERVE": "true"}, seconds)
    few, many = batch(8, seconds), batch(80, seconds)
    print(f"10 times the jobs cost {many / few:.1f} times as much (target: at most 10)")


if __name__ == "__main__":
    main()
