"""How much a priority shortens an urgent worker's answers beside training jobs, and what that costs them.

The worker answers a page every 40 ms. The same processes are measured with equal priorities, which leaves them to the
driver's time slices, and with the worker's priority raised. A machine's speed drifts, so the cases take turns in
several rounds. The card needs 72 GiB.

The simulated driver lets no process slow another, so there the figures show only that jobs are held back.
"""

import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from harness.daemons import daemons, have_ended
from harness.options import parser_for, run_parts
from harness.paced import PAUSE, Figures, pooled, repeat
from harness.product import GPU_SHARE, ask, environment, workload
from harness.workers import Worker, end

# Training must be under way, and must have noticed a new priority, before the worker is timed.
SETTLING = 0.3
PEER_SETTLING = 3
CAPS = {"page": 2048, "graph_page": 2048, "train": 10240, "jax": 8192}
URGENT = 10
ONE, THREE = "one trainer", "three trainers"


class Case(NamedTuple):
    beside: str
    way: str
    others: Sequence[Worker]
    priority: int = 0


#: A case, with the figures of the urgent worker and then of each of the others.
Row = tuple[Case, list[Figures]]


def program(kind: str) -> list[str]:
    if "SIMULATED_GPU" in os.environ:
        kind = "simulated_page" if "page" in kind else "simulated_train"
    return workload("paced", kind)


def job(kind: str, environ: Mapping[str, str], *flags: str) -> Worker:
    argv = [GPU_SHARE, "run", "--memory", f"{CAPS[kind]}MiB", "--label", kind, *flags, "--", *program(kind)]
    return Worker(argv, environ, kind)


@contextlib.contextmanager
def running(*workers: Worker) -> Iterator[None]:
    try:
        for worker in workers:
            worker.started()
        yield
    finally:
        if any(statuses := end(workers)):
            sys.exit(f"the workers ended with the statuses {statuses}")


def together(
    urgent: Worker, others: Sequence[Worker], seconds: float, settling: float = SETTLING
) -> list[Figures]:
    """The urgent worker's figures, and then the others', all for the same stretch of time."""

    def work(worker: Worker) -> Figures:
        pause = PAUSE if worker is urgent else 0
        repeat(worker, settling, pause)
        return repeat(worker, seconds, pause)

    with ThreadPoolExecutor(1 + len(others)) as pool:
        return list(pool.map(work, [urgent, *others]))


def in_rounds(
    urgent: Worker, cases: Sequence[Case], environ: Mapping[str, str], options: Namespace
) -> Iterator[Row]:
    (job_id,) = (each["id"] for each in ask(environ, "status")["jobs"] if each["label"] == urgent.label)
    found: list[list[list[Figures]]] = [[] for _ in cases]
    for _ in range(options.rounds):
        for priority in (0, URGENT):
            argv = [GPU_SHARE, "set", job_id, f"--priority={priority}"]
            subprocess.run(argv, env=environ, check=True, capture_output=True)
            time.sleep(SETTLING)
            for case, rounds in zip(cases, found, strict=True):
                if case.priority == priority:
                    rounds.append(together(urgent, case.others, options.seconds / options.rounds))
    for case, rounds in zip(cases, found, strict=True):
        yield case, [pooled(each) for each in zip(*rounds, strict=True)]


def beside_the_peer(urgent: Worker, folder: Path, options: Namespace) -> Iterator[Row]:
    """A peer may find its process by what is new on the card, so they start one by one.

    Its limit follows the card's utilisation, so each case gets time to settle and is measured in one piece.
    """
    with contextlib.ExitStack() as stack:
        trainers: list[Worker] = []
        for count, beside in ((1, ONE), (3, THREE)):
            while len(trainers) < count:
                words = shlex.split(
                    options.peer.format(mib=CAPS["train"], file=folder / f"peer-{len(trainers)}")
                )
                environ = environment() | dict(word.split("=", 1) for word in words)
                trainers.append(Worker(program("train"), environ, "train"))
                stack.enter_context(running(trainers[-1]))
            yield Case(beside, "peer", trainers), together(urgent, trainers, options.seconds, PEER_SETTLING)


def show(rows: Iterable[Row], usual: dict[str, Figures], urgent: str) -> bool:
    """The first row is the worker alone. Returns whether any answer differed from its program's usual one."""
    first_rates, is_wrong = {}, False
    print("Targets: 1.2 times the worker's own 99th percentile, and 88% of the background's steps")
    for case, (page, *background) in rows:
        alone, rate = usual.setdefault(urgent, page), sum(each.rate for each in background)
        first_rate = first_rates.setdefault(case.beside, rate)
        answers = zip(case.others, background, strict=True)
        is_same = page.is_like(alone) and all(each.is_like(usual[who.label]) for who, each in answers)
        is_wrong |= not is_same
        print(
            f"{case.beside:15}{case.way:20}{len(page.times):4} pages, median {page.median:4.1f} ms, "
            f"99th percentile {page.slowest:4.1f} ms = {page.slowest / alone.slowest:.2f}x"
            + (f"; background {rate:5.1f} steps/s = {rate / first_rate:4.0%}" if background else "")
            + ("" if is_same else "; OTHER ANSWERS")
        )
    return is_wrong


def compare(folder: Path, options: Namespace, *flags: str) -> bool:
    # An MPS client must end by itself, so an escape must not stop it.
    environ, earlier = environment(folder, STRICT="false"), daemons()
    urgent, in_jax = job(options.worker, environ, *flags), job("jax", environ, *flags)
    trainers = [job("train", environ, *flags) for _ in range(3)]
    low = [
        job("train", environ | {"CUDA_MPS_CLIENT_PRIORITY": "1"}, *flags) for _ in range(3 if flags else 0)
    ]

    cases, unordered = [Case("alone", "", [])], "MPS alone" if flags else "time slices"
    for beside, ours, lowered in (
        (ONE, trainers[:1], low[:1]),
        (THREE, trainers, low),
        ("a JAX job", [in_jax], []),
    ):
        cases += [Case(beside, unordered, ours), Case(beside, "priority", ours, URGENT)]
        cases += [Case(beside, "MPS client priority", lowered)] if lowered else []
    try:
        with running(urgent, in_jax, *trainers, *low):
            usual = {each.label: repeat(each, SETTLING) for each in (trainers[0], in_jax)}
            peer = beside_the_peer(urgent, folder, options) if options.peer and not flags else ()
            return show(chain(in_rounds(urgent, cases, environ, options), peer), usual, urgent.label)
    finally:
        have_ended(earlier)


def time_slices(folder: Path, options: Namespace) -> bool:
    return compare(folder, options)


def mps(folder: Path, options: Namespace) -> bool:
    """Every job has --mps."""
    return compare(folder, options, "--mps")


def lone(folder: Path, options: Namespace) -> None:
    """They take turns, and each has a ledger of its own, so none knows of another."""
    workers = {"bare": Worker(program("train"), environment(), "bare")}
    for priority in (0, URGENT, -URGENT):
        environ = environment(folder / str(priority))
        workers[f"priority {priority}"] = job("train", environ, f"--priority={priority}")
    with running(*workers.values()):
        rounds = [[repeat(each, 0.4).median for each in workers.values()] for _ in range(options.rounds)]
    bare, *others = map(statistics.median, zip(*rounds, strict=True))
    print(f"a bare training step takes {bare:.2f} ms")
    for name, median in zip(list(workers)[1:], others, strict=True):
        print(f"  {name:14} {median / bare:.3f}x (target: 1.01)")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="how long each case is measured in all")
    parser.add_argument("--rounds", type=int, default=4, help="the rounds into which that time is split")
    parser.add_argument(
        "--worker",
        choices=("page", "graph_page"),
        default="page",
        help="the urgent worker launches its kernels one by one, or as one CUDA graph",
    )
    parser.add_argument(
        "--peer",
        help="the environment that puts a peer's compute limit on a background job, as in\n"
        "'LD_PRELOAD=/path/peer.so ITS_SHARE=30 ITS_LIMIT={mib}m ITS_FILE={file}'",
    )
    run_parts(parser, time_slices, mps, lone)
