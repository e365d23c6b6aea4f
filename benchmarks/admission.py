"""How soon a waiting job starts once there is room, and what `gpu-share run` adds to a command.

    python benchmarks/admission.py [--rounds 15] [--real]

It uses a simulated card, or with --real the machine's first card, which should be idle.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

TESTS = Path(__file__).absolute().parent.parent / "tests"
sys.path.insert(0, str(TESTS))

from rig import Machine  # noqa: E402

COMMAND = shutil.which("gpu-share", path=os.path.dirname(sys.executable)) or "gpu-share"
HOLD = ["sh", "-c", "echo; exec cat"]
OUTSIDER = """
import sys
from rig import cuda
cuda.start()
block = cuda.allocate(cuda.memory_info()[1] // 2)
print(flush=True)
sys.stdin.read()
cuda.free(block)
import time; time.sleep(60)
"""
TURNOVER = """
import time
from gpu_share import _ledger, _settings
from gpu_share._job import needs, spec
settings = _settings.load(arguments={"memory_limit": "25%"})
ledger, need = _ledger.Ledger(settings.state_dir), needs.of(spec.JobSpec(settings))
for count in (1_000, 10_000):
    began = time.perf_counter()
    for _ in range(count):
        ledger.reserve(need).release()
    print(f"reserve and release, {count:,} times: {(time.perf_counter() - began) / count * 1000:.2f} ms each")
"""

Environment = dict[str, str]


def run(memory: str, command: list[str]) -> list[str]:
    return [COMMAND, "run", "--memory", memory, "--", *command]


@contextlib.contextmanager
def started(argv: list[str], env: Environment) -> Iterator["subprocess.Popen[str]"]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        argv, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def admission(env: Environment, event: str) -> float:
    """Milliseconds from the event to the waiting job's own first reading of the clock."""
    occupant = [sys.executable, "-c", OUTSIDER] if event == "an outside process frees" else run("60%", HOLD)
    with started(occupant, env) as holder:
        assert holder.stdin
        assert holder.stdout
        holder.stdout.readline()
        with started(run("60%", ["date", "+%s.%N"]), env) as waiter:
            assert waiter.stdout
            assert waiter.stderr
            next(line for line in waiter.stderr if "waiting for" in line)
            time.sleep(random.uniform(0.05, 0.3))
            moment = time.time()
            if event == "a job is killed":
                os.killpg(holder.pid, signal.SIGKILL)
            else:
                holder.stdin.close()
            return (float(waiter.stdout.readline()) - moment) * 1000


def costs(env: Environment, rounds: int) -> dict[str, float]:
    """Median milliseconds of each command, taken in turns."""
    commands = {
        "true": ["true"],
        "run": run("25%", ["true"]),
        "python": [sys.executable, "-c", "pass"],
        "import": [sys.executable, "-c", "import pydantic_settings"],
    }
    # With one of our variables set, the start-up hook would count against the bare import.
    bare = {name: value for name, value in env.items() if not name.startswith("GPU_SHARE_")}
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, argv in commands.items():
            began = time.perf_counter()
            subprocess.run(argv, env=env if name == "run" else bare, check=True)
            times[name].append((time.perf_counter() - began) * 1000)
    return {name: statistics.median(taken) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--real", action="store_true", help="use the real driver")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        real = {**os.environ, "PYTHONPATH": str(TESTS)}
        env = real if given.real else stack.enter_context(Machine(folder, [8192])).env()
        env |= {"GPU_SHARE_STATE_DIR": f"{folder}/ledger", "CUDA_VISIBLE_DEVICES": "0"}
        cost = costs(env, given.rounds)
        added, imported = cost["run"] - cost["true"], cost["import"] - cost["python"]
        print(f"run adds {added:.0f} ms; importing pydantic-settings adds {imported:.0f} ms")
        print(f"ratio {added / imported:.2f} (target: at most 1.6)")
        for event in ("a job ends", "a job is killed", "an outside process frees"):
            delays = [admission(env, event) for _ in range(given.rounds)]
            middle = statistics.median(delays)
            print(f"{event}: the next starts in {middle:.0f} ms, at worst {max(delays):.0f} (target: 100)")
        sys.stdout.flush()
        subprocess.run([sys.executable, "-c", TURNOVER], env=env, check=True)


if __name__ == "__main__":
    main()
