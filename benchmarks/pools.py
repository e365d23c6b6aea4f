"""Pool retention and giving memory back, on the first GPU. Needs nvcc, matplotlib and PyTorch.

python benchmarks/pools.py [PLOT.png]
"""

import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from watching import ALLOCATORS, environment, watch

from gpu_share._sizes import GIB, KIB, MIB, spell

HERE = Path(__file__).parent
RETAINED = 2 * GIB
NONE, OURS, BY_HAND = "no retention", "GPU_SHARE_POOL_RETAIN=2GiB", "threshold set by hand"

Times = dict[tuple[str, int], float]  # microseconds by direction and size


def sweep(program: str) -> dict[str, Times]:
    """A C program that knows nothing of gpu-share. The median of three alternating runs counts."""
    under_run = [sys.executable, "-m", "gpu_share", "run", "--memory", "24GiB", "--", program]
    commands = {
        NONE: ([program], {}),
        OURS: (under_run, {"GPU_SHARE_POOL_RETAIN": spell(RETAINED)}),
        BY_HAND: ([program, str(RETAINED)], {}),
    }
    rounds = [{name: _times(*command) for name, command in commands.items()} for _ in range(3)]
    return {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in rounds[0][name]}
        for name in commands
    }


def _times(command: list[str], variables: dict[str, str]) -> Times:
    output = subprocess.run(
        command, env=environment(variables), stdout=subprocess.PIPE, text=True, check=True
    )
    return {(way, int(size)): float(time) for way, size, time in map(str.split, output.stdout.splitlines())}


def summarise(times: dict[str, Times]) -> None:
    within = [key for key in times[OURS] if 512 * KIB <= key[1] <= RETAINED]
    gain = {key: times[NONE][key] / times[OURS][key] for key in within}
    for size in (512 * KIB, 16 * MIB, 256 * MIB, GIB):
        figures = "  ".join(f"{name}: {times[name]['up', size]:.1f} us" for name in times)
        print(f"{spell(size):>7}  {figures}  gain up {gain['up', size]:.0f}x, down {gain['down', size]:.0f}x")
    ratios = [times[OURS][key] / times[BY_HAND][key] for key in within]
    print(f"512KiB to {spell(RETAINED)}: least gain {min(gain.values()):.0f}x")
    print(f"against the threshold by hand: median {statistics.median(ratios):.2f}x, worst {max(ratios):.2f}x")


def plot(times: dict[str, Times], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, series), colour in zip(times.items(), ("#D55E00", "#0072B2", "#999999"), strict=True):
        for way, style in (("up", "-"), ("down", ":")):
            sizes = sorted(size for direction, size in series if direction == way)
            axes.plot(
                sizes, [series[way, size] for size in sizes], style, color=colour, label=f"{name}, {way}"
            )
    axes.set(xscale="log", yscale="log", xlabel="block", ylabel="allocate, free and synchronise (µs)")
    ticks = [8, KIB, 32 * KIB, MIB, 32 * MIB, RETAINED, 16 * GIB]
    axes.set_xticks(ticks, [spell(tick) for tick in ticks])
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def give_back() -> None:
    command = [sys.executable, str(HERE / "torch_workloads.py"), "give_back"]
    cases = [{**variables, "GPU_SHARE_MEMORY_LIMIT": "12GiB"} for variables in ALLOCATORS.values()]
    with ThreadPoolExecutor() as pool:
        for name, run in zip(ALLOCATORS, pool.map(watch, [command] * len(cases), cases), strict=True):
            print(f"PyTorch, {name}, MiB: {run.answer}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["nvcc", "-O2", "-o", f"{folder}/sweep", HERE / "pool_sweep.c"], check=True)
        times = sweep(f"{folder}/sweep")
    summarise(times)
    if sys.argv[1:]:
        plot(times, sys.argv[1])
    give_back()


if __name__ == "__main__":
    main()
