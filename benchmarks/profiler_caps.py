"""Are the profiler's predictions true? Needs a GPU with 70 GB free, torchvision, transformers and kraken.

Profiles the example pair and three programs that we did not write, then searches for the smallest cap under
which each finishes. Runs go in parallel, so each round of the bisection cuts its range in several places.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
PIPELINE = HERE.parent / "examples" / "pipeline"
GPU_SHARE = [sys.executable, "-m", "gpu_share"]
WORKLOADS = [sys.executable, str(HERE / "profiler_workloads.py")]
PROGRAMS = {
    "kraken": ["kraken", "--raise-on-error", "-d", "cuda:0", "-i", "page.png", "out.json", "segment", "-bl"],
    "detector": [*WORKLOADS, "detector"],
    "transformer": [*WORKLOADS, "transformer"],
}
ENVIRON = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def profile(name: str, command: list[str], *flags: str) -> dict[str, Any]:
    words = [*GPU_SHARE, "profile", "--json", "--record", f"{name}.json", *flags, "--", *command]
    done = subprocess.run(words, capture_output=True, text=True, env=ENVIRON)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr[-1500:]}")
    return {**json.loads(done.stdout), "output": done.stderr.strip().splitlines()[-1:]}


def finishes(command: list[str], cap: int) -> bool:
    environ = {**ENVIRON, "GPU_SHARE_MEMORY_LIMIT": f"{cap}MiB"}
    return (
        subprocess.run([*GPU_SHARE, "run", "--", *command], capture_output=True, env=environ).returncode == 0
    )


def smallest(command: list[str], recommended: int, probes: int, rounds: int) -> tuple[bool, int, int]:
    """Whether the recommended cap works, the largest that fails below the smallest that works, and that one."""
    outcomes: dict[int, bool] = {}
    caps = [round(recommended * (1 - 0.2 * step / (probes - 1))) for step in range(probes)]
    low, high = 0, 2 * recommended
    for _ in range(rounds):
        with ThreadPoolExecutor(probes) as pool:
            outcomes |= zip(caps, pool.map(lambda cap: finishes(command, cap), caps), strict=True)
        high = min((cap for cap, works in outcomes.items() if works), default=high)
        low = max((cap for cap, works in outcomes.items() if not works and cap < high), default=0)
        caps = [low + (high - low) * step // (probes + 1) for step in range(1, probes + 1)]
    return outcomes[recommended], low, high


def findings(report: dict[str, Any]) -> str:
    result = report["tensors"][0]
    rows = [f"  tensors peak at {result['peak'] >> 20} MiB, {result['lowest_peak'] >> 20} with every fix"]
    rows += [
        f"  -{f['peak_drop'] / 2**20:.1f} MiB {f['kind']} x{f['count']}: {f['allocated_at']} / {f['last_used_at']}"
        for f in result["findings"][:4]
    ]
    return "\n".join(rows).replace(f"{HERE.parent}/", "")


def example() -> str:
    def twin(name: str) -> dict[str, Any]:
        return profile(name, [sys.executable, str(PIPELINE / f"{name}.py")], "--tensors")

    with ThreadPoolExecutor() as pool:
        wasteful, fixed = pool.map(twin, ["wasteful", "fixed"])
    before, after = wasteful["job"]["gpu_peak_mib"], fixed["job"]["gpu_peak_mib"]
    predicted = (wasteful["tensors"][0]["peak"] - wasteful["tensors"][0]["lowest_peak"]) >> 20
    return (
        f"example: {before} to {after} MiB, {1 - after / before:.1%} lower; saved {before - after}, predicted "
        f"{predicted}; same output: {wasteful['output'] == fixed['output']}\n{findings(wasteful)}\n"
        f"fixed twin:\n{findings(fixed)}"
    )


def program(name: str, probes: int, rounds: int) -> str:
    command = PROGRAMS[name]
    with ThreadPoolExecutor() as pool:
        tensors = pool.submit(profile, f"{name}-tensors", command, "--tensors")
        found = profile(name, command)["programs"][0]
        cap = found["recommended_cap_mib"]
        print(
            f"{name}: peak {found['gpu_peak_mib']}, needed {found['needed_mib']}, cap {cap} MiB", flush=True
        )
        works, low, high = smallest(command, cap, probes, rounds)
    return (
        f"{name}: finishes under its cap: {works}; fails at {low}, works at {high} MiB; the cap is "
        f"{cap / high:.3f}x to {cap / max(low, 1):.3f}x the smallest\n{findings(tensors.result())}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["example", *PROGRAMS])
    parser.add_argument("--probes", type=int, default=5, help="runs at once for each program")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--keep", help="a folder to leave the records in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        os.chdir(options.keep or folder)
        subprocess.run([sys.executable, str(HERE / "pages.py"), "page.png"], check=True)
        jobs = [
            pool.submit(example)
            if name == "example"
            else pool.submit(program, name, options.probes, options.rounds)
            for name in options.names
        ]
        for job in as_completed(jobs):
            print(job.exception() or job.result(), flush=True)
    sys.exit(any(job.exception() for job in jobs))


if __name__ == "__main__":
    main()
