"""What `gpu-share batch` spends on each job, at 1,000 jobs and at 10,000, beside xargs.

    python benchmarks/batch_cost.py [--real] [COUNT ...]

Each job is `true` under a cap, one at a time, so the figure is all overhead: reserving, the guard's set-up,
the shell, the log and the state. It uses two simulated cards, or with --real the machine's own.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent / "tests"))

from rig import Machine


def timed(argv: list[str], jobs: str, environ: dict[str, str]) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run(argv, input=jobs, env=environ, text=True, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", metavar="COUNT", type=int, nargs="*", default=[1_000, 10_000])
    parser.add_argument("--real", action="store_true", help="use the real driver")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        environ = dict(os.environ) if given.real else stack.enter_context(Machine(folder, [8192, 8192])).env()
        environ["GPU_SHARE_STATE_DIR"] = f"{folder}/ledger"
        for count in given.counts:
            jobs = "".join(f"true {number}\n" for number in range(count))
            options = ["-j", "1", "--memory", "2GiB", "--json", "--logs", f"{folder}/{count}"]
            whole, output = timed([sys.executable, "-m", "gpu_share", "batch", *options], jobs, environ)
            summary = json.loads(output)
            if not all(job["gpu"] for job in summary["jobs"]):
                sys.exit("the jobs were given no GPU, so nothing was measured")
            bare, _ = timed(["xargs", "-d", "\n", "-n", "1", "/bin/sh", "-c"], jobs, environ)
            print(
                f"{count:>6,} jobs: {1000 * whole / count:.2f} ms each, {1000 * summary['seconds'] / count:.2f} "
                f"without the batch's own start (target: under 20); xargs {1000 * bare / count:.2f} ms",
                flush=True,
            )


if __name__ == "__main__":
    main()
