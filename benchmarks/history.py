"""What the history adds to a job, and how long its queries take over a million records.

    python benchmarks/history.py [recording] [queries] [--records 1000000]

Recording is a simulated batch of `true` with the history on and off in turns, and, for a process that is capped by
the variable alone, the modules that it loads and the calls that it makes. Queries are whole commands, start included.
"""

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "tests"))

from gpu_share._history import JobRecord, spool, store
from gpu_share._sizes import MIB
from rig import Machine

GPU_SHARE = [sys.executable, "-m", "gpu_share"]
JOBS, TURNS = 300, 5
ONE_PROCESS = """
import time, gpu_share._api.activation, gpu_share._job.recording as recording
spent = []
def timed(call):
    def run(*arguments):
        start = time.thread_time()
        result = call(*arguments)
        spent.append(time.thread_time() - start)
        return result
    return run
recording.enter = timed(recording.enter)
gpu_share.apply()
timed(recording._leave)(recording.own())
print(sum(spent))
"""
IMPORTS = """
import time, gpu_share._settings, gpu_share._caps, gpu_share._ledger
start = time.thread_time()
import gpu_share._job.recording
print(time.thread_time() - start)
"""
QUERIES = (
    "",
    "--since 12h --outcome failed",
    "--program program-3",
    "--outcome lost --label nobody",
    "--summary",
    "--summary --since 7d",
)


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def recording(gpu: Machine) -> None:
    variables = {"GPU_SHARE_STATE_DIR": gpu.folder / "ledger"}
    wall: dict[str, list[float]] = {"off": [], "history.db": []}
    cpu: dict[str, list[float]] = {"off": [], "history.db": []}
    for history in [*wall] * TURNS:
        argv, before = [*GPU_SHARE, "batch", "-j", "1", "--memory", "2GiB", "--json"], children_cpu()
        done = gpu.run(argv, input="true\n" * JOBS, env={**variables, "GPU_SHARE_HISTORY": history})
        wall[history].append(1000 * json.loads(done.stdout)["seconds"] / JOBS)
        cpu[history].append(1000 * (children_cpu() - before) / JOBS)
    for name, times in (("wall", wall), ("CPU", cpu)):
        off, on = map(statistics.median, times.values())
        print(
            f"a job of a batch, {name}: {off:.2f} ms without, {on:.2f} with: {on - off:+.2f} (target: under 5)"
        )
    capped = {**variables, "GPU_SHARE_HISTORY": "history.db", "GPU_SHARE_MEMORY_LIMIT": "2GiB"}
    calls = statistics.median(1000 * float(gpu.python(ONE_PROCESS, env=capped).stdout) for _ in range(TURNS))
    imports = statistics.median(1000 * float(gpu.python(IMPORTS).stdout) for _ in range(TURNS))
    print(
        f"one capped process: {calls:.2f} ms of CPU in calls and {imports:.2f} ms in imports (target: under 5)"
    )


def fill(path: Path, count: int) -> None:
    """A year of 20 programs, by the way that real records take but for the spool."""
    dice, now = random.Random(0), time.time()
    spool.begin(path, JobRecord("first", "first", 0)).close()
    with store.reading(path) as database, database:
        database.execute("PRAGMA cache_size = -400000")
        database.execute("BEGIN")
        for number in range(count):
            started, size = now - 365 * 86400 * (1 - number / count), dice.randrange(700, 4000) * MIB
            program = f"program-{dice.randrange(20)}"
            record = JobRecord(
                f"{number:019x}",
                program,
                started,
                command=f"{program} --input /data/volume-{number // 500}/page-{number}.tif",
                cards=["GPU-a05e11ed-0123-4567-89ab-cdef00000000"],
                ended=started + 20,
                cap=4096 * MIB,
                cap_source="--memory 4GiB",
                peak=size,
                needed=size if number > count - 10_000 else None,  # only the newest are kept to learn from
                host_peak=size,
                status=int(dice.random() < 0.02),
            )
            store.add(database, record, live=False)


def queries(gpu: Machine, count: int) -> None:
    fill(path := gpu.folder / "million.db", count)
    print(f"{count:,} records in {path.stat().st_size // MIB} MiB")
    for history, query in [("empty.db", ""), *((path, query) for query in QUERIES)]:
        times = []
        for _ in range(3):
            start, before = time.perf_counter(), children_cpu()
            gpu.run(
                [*GPU_SHARE, "history", *query.split()],
                env={"GPU_SHARE_HISTORY": history},
                stdout=subprocess.DEVNULL,
            )
            times.append((time.perf_counter() - start, children_cpu() - before))
        name = f"history {query}" if history == path else "history, with no record"
        print(f"{name}: {min(times)[0]:.2f} s, {min(times)[1]:.2f} of CPU (target: under 1)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["recording", "queries"])
    parser.add_argument("--records", type=int, default=1_000_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Machine(folder) as gpu:
        if "recording" in given.parts:
            recording(gpu)
        if "queries" in given.parts:
            queries(gpu, given.records)


if __name__ == "__main__":
    main()
