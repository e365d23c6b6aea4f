"""60 mixed PyTorch jobs whose caps sum to three times the card: by `batch`, by `xargs -P`, and one at a time.

    python benchmarks/batch_mixed.py [--width 32] [batch] [xargs] [serial]

It needs an idle card of 80 GB. Each job keeps a data set on the GPU that is 1.5 GiB smaller than its cap.
"""

import argparse
import itertools
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from watching import environment

from gpu_share import _devices
from gpu_share._sizes import MIB

WORKLOADS = Path(__file__).absolute().with_name("batch_workloads.py")
# In eightieths of the card; six of each.
CAPS = (2, 2, 2, 3, 3, 4, 4, 5, 6, 9)
BESIDE_THE_DATA = 1536


def make_jobs(total: int) -> list[tuple[int, str]]:
    """Each job's cap in MiB, and its command."""
    caps = [share * total // 80 // MIB for share in CAPS * 6]
    random.Random(0).shuffle(caps)
    kinds = itertools.cycle(("mlp", "attention", "convnet"))
    program = [sys.executable, str(WORKLOADS)]
    return [(cap, shlex.join([*program, next(kinds), str(cap - BESIDE_THE_DATA)])) for cap in caps]


def measure(name: str, argv: Sequence[str], lines: Sequence[str], logs: Path, limit: float) -> None:
    """Run a launcher on its lines, sampling the card, and count the outcomes in the jobs' logs."""
    card, peak, start = _devices.visible()[0], 0, time.perf_counter()
    environ = environment({"CUDA_VISIBLE_DEVICES": card.uuid, "GPU_SHARE_STATE_DIR": f"{logs}.ledger"})
    if argv[0] == "xargs":
        del environ["GPU_SHARE_STATE_DIR"]
    (listing := logs.with_suffix(".txt")).write_text("".join(f"{line}\n" for line in lines))
    with (
        listing.open() as stdin,
        subprocess.Popen(argv, stdin=stdin, env=environ, stdout=sys.stderr) as launcher,
    ):
        while launcher.poll() is None:
            memory = _devices.memory(card)
            peak = max(peak, memory.used // MIB if memory else 0)
            if time.perf_counter() - start > limit:
                launcher.terminate()
            time.sleep(0.05)
    seconds = time.perf_counter() - start
    outputs = [log.read_text() for log in logs.glob("*.log")]
    failures = [text for text in outputs if "Traceback" in text]
    succeeded = sum(text.endswith("done\n") for text in outputs)
    # A full card also shows as a library that cannot start.
    full = sum(any(sign in text for sign in ("out of memory", "ALLOC_FAILED")) for text in failures)
    print(
        f"{name}: {seconds:.1f} s, {succeeded} of {len(lines)} succeeded, {len(failures)} failed "
        f"({full} out of memory), peak {peak:,} MiB" + (", stopped at the limit" if seconds > limit else ""),
        flush=True,
    )
    for last in sorted({text.strip().splitlines()[-1][:70] for text in failures})[:3]:
        print(f"    {last}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("legs", nargs="*", default=["batch", "xargs", "serial"])
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--jobs", type=int, default=60, help="run only the first few")
    parser.add_argument("--limit", type=float, default=1800, help="seconds after which a leg is stopped")
    given = parser.parse_args()
    card = _devices.visible()[0]
    jobs = make_jobs(card.total or 0)[: given.jobs]
    print(
        f"{card.name}: caps sum to {sum(cap for cap, _ in jobs) * MIB / (card.total or 1):.2f} times the card"
    )
    for leg in given.legs:
        with tempfile.TemporaryDirectory() as folder:
            (logs := Path(folder, "logs")).mkdir()
            width = "1" if leg == "serial" else str(given.width)
            if leg == "batch":
                argv = [sys.executable, "-m", "gpu_share", "batch", "-j", width, "--logs", str(logs)]
                lines = [f"--memory {cap}MiB {job} && echo done" for cap, job in jobs]
            else:
                argv = ["xargs", "-P", width, "-d", "\n", "-n", "1", "/bin/sh", "-c"]
                lines = [f"({job} && echo done) >{logs}/{n}.log 2>&1" for n, (_, job) in enumerate(jobs)]
            measure(f"{leg}, {width} wide", argv, lines, logs, given.limit)


if __name__ == "__main__":
    main()
