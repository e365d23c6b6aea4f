"""Many small workers: --mps under a cap, against MPS started by hand and against time slices.

Each daemon has a private pipe folder. No worker is ever signalled: it ends with its input, and then its daemon quits.
The part `driver` needs no framework. `segment` needs kraken, and `trocr` needs transformers.
"""

import contextlib
import math
import os
import statistics
import subprocess
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness.daemons import daemons, have_ended
from harness.options import Part, parser_for, run_parts
from harness.product import GPU_SHARE, environment, workload
from harness.workers import Worker, end

CONTROL, PIPE = "nvidia-cuda-mps-control", "CUDA_MPS_PIPE_DIRECTORY"
CAPS = {"line": "2GiB", "page": "2GiB", "segment": "4GiB", "trocr": "3GiB", "driver": "1GiB"}
# A cap may make cuDNN choose another algorithm, which rounds differently.
SAME_ANSWER = 1e-3


class Throughput(NamedTuple):
    #: Steps a second from all workers together: the median of the rounds.
    rate: float
    results: set[float]
    clients: int
    statuses: list[int]


def measure(argv: Sequence[str], environ: Mapping[str, str], options: Namespace) -> Throughput:
    workers: list[Worker] = []
    try:
        workers += (Worker(argv, environ, str(number)) for number in range(options.workers))
        with ThreadPoolExecutor(len(workers)) as pool:
            list(pool.map(Worker.started, workers))
            rounds = [
                list(pool.map(lambda worker: worker.ask(options.seconds)[0], workers))
                for _ in range(options.rounds)
            ]
    finally:
        statuses = end(workers)
    return Throughput(
        statistics.median(sum(rate for rate, _, _ in answers) for answers in rounds),
        {result for answers in rounds for _, result, _ in answers},
        sum(bool(is_client) for _, _, is_client in rounds[-1]),
        statuses,
    )


@contextlib.contextmanager
def daemon_by_hand(folder: Path, environ: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """The environment of its clients."""
    (pipe := folder / "pipe").mkdir(0o700)
    inside = {**environ, PIPE: str(pipe), "CUDA_MPS_LOG_DIRECTORY": str(pipe)}
    subprocess.run([CONTROL, "-d"], env=inside, stdout=subprocess.DEVNULL, check=True)
    try:
        subprocess.run(
            [CONTROL], input=f"start_server -uid {os.geteuid()}\n", text=True, env=inside, check=True
        )
        yield inside
    finally:
        subprocess.run([CONTROL], input="quit\n", text=True, env=inside, check=False)  # waits for the clients


def compare(kind: str, folder: Path, options: Namespace) -> bool:
    # A pipe folder without a daemon keeps every worker from one that the machine may have.
    # Without STRICT=false, an escape would stop its worker.
    environ = environment(folder, STRICT="false")
    environ |= {"CUDA_VISIBLE_DEVICES": "0", PIPE: str(folder / "no-daemon")}
    bare, earlier = workload("steady", kind), daemons()
    slices = measure(bare, environ, options)
    with daemon_by_hand(folder, environ) as inside:
        by_hand = measure(bare, inside, options)
    is_tidy = have_ended(earlier)
    try:
        ours = measure([GPU_SHARE, "run", "--mps", "--memory", CAPS[kind], "--", *bare], environ, options)
    finally:
        is_tidy &= have_ended(earlier)

    ways = {"time slices": slices, "MPS by hand": by_hand, f"--mps --memory {CAPS[kind]}": ours}
    for name, way in ways.items():
        print(
            f"{name:22}{way.rate:10,.1f} steps a second, {way.rate / slices.rate:.2f}x time slices; "
            f"{way.clients} of {options.workers} workers were MPS clients"
        )
    print(f"--mps gives {ours.rate / by_hand.rate:.2f}x MPS by hand (target: at least 0.97)")
    results = set().union(*(way.results for way in ways.values()))
    checks = {
        f"the answers differ: {sorted(results)}": math.isclose(
            min(results), max(results), rel_tol=SAME_ANSWER
        ),
        "the wrong workers were clients": (slices.clients, by_hand.clients, ours.clients)
        == (0, options.workers, options.workers),
        "a worker has failed": not any(status for way in ways.values() for status in way.statuses),
        "a daemon has not ended": is_tidy,
    }
    faults = [fault for fault, holds in checks.items() if not holds]
    print(
        "; ".join(faults)
        or f"the answers {'are identical' if len(results) == 1 else 'agree'}; no daemon is left"
    )
    return bool(faults)


def part(kind: str) -> Part:
    def run(folder: Path, options: Namespace) -> bool:
        return compare(kind, folder, options)

    run.__name__ = kind
    return run


parser = parser_for(__doc__)
parser.add_argument("--workers", type=int, default=12)
parser.add_argument("--seconds", type=float, default=3, help="of each round")
parser.add_argument("--rounds", type=int, default=3)
run_parts(parser, *map(part, CAPS))
