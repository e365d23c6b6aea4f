"""Page throughput of 14 workers under `gpu-share batch`, beside the same workers started by hand.

    python benchmarks/batch_pages.py [--workers 14] [--rounds 4] [--seconds 1.5]

Throughput drifts a good deal from run to run, so both teams stay loaded and work in alternating windows.
"""

import argparse
import contextlib
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from pages import page
from watching import environment

WORKLOADS = Path(__file__).absolute().with_name("batch_workloads.py")
TEAMS = ("hand", "batch")
_PAUSE = 0.25


def launchers(team: str, folder: Path, count: int) -> list[list[str]]:
    workers = [[sys.executable, str(WORKLOADS), "pages", str(folder), f"{team}-{n}"] for n in range(count)]
    if team == "hand":
        return workers
    (listing := folder / "jobs.txt").write_text("".join(f"{shlex.join(worker)}\n" for worker in workers))
    return [[sys.executable, "-m", "gpu_share", "batch", "-j", str(count), "--memory", "3GiB", str(listing)]]


def await_ready(team: str, folder: Path, count: int, processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    while len(list(folder.glob(f"{team}-*.ready"))) < count:
        logs = [log.read_text() for log in folder.glob("*.logs/*.log")]
        if any(process.poll() is not None for process in processes) or any(
            "Traceback" in log for log in logs
        ):
            sys.exit(f"a worker of the {team} team failed\n{max(logs, key=len, default='')}")
        time.sleep(0.05)


def schedule(folder: Path, rounds: int, seconds: float) -> None:
    windows: dict[str, list[tuple[float, float]]] = {team: [] for team in TEAMS}
    start = time.time() + 0.5
    for number in range(rounds):
        for team in TEAMS[:: -1 if number % 2 else 1]:
            windows[team].append((start, start + seconds))
            start += seconds + _PAUSE
    (folder / "windows").write_text(json.dumps({**windows, "end": start}))
    (folder / "windows").rename(folder / "windows.json")


def throughput(team: str, folder: Path) -> float:
    answers = [json.loads(path.read_text()) for path in folder.glob(f"{team}-*.rates")]
    windows = [sum(rates) for rates in zip(*(answer["rates"] for answer in answers), strict=True)]
    mean, devices = statistics.mean(windows), ", ".join({answer["device"] for answer in answers})
    print(f"{team}: {mean:.1f} pages/s on {devices}; by window {' '.join(f'{rate:.1f}' for rate in windows)}")
    return float(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=14)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1.5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, processes = Path(name), []
        page().save(folder / "page.png")
        for team in TEAMS:
            start = time.perf_counter()
            for argv in launchers(team, folder, given.workers):
                processes.append(stack.enter_context(subprocess.Popen(argv, env=environment({}))))
                stack.callback(processes[-1].terminate)
            await_ready(team, folder, given.workers, processes)
            print(f"{team}: ready in {time.perf_counter() - start:.1f} s", flush=True)
        schedule(folder, given.rounds, given.seconds)
        if any(process.wait() for process in processes):
            sys.exit("a worker failed")
        hand, batch = (throughput(team, folder) for team in TEAMS)
        print(f"ratio {batch / hand:.3f} (target: at least 0.95)")


if __name__ == "__main__":
    main()
