"""A night's batch beside an urgent worker: auto, --mps and a priority, against one safe cap and time slices.

Each job of the batch loads two models and reads one document. Most pages are A5 to A3, and every fourth document
has a fold-out of A1 or A0. The batch runs inside a reservation, its room. The worker and the MPS server are outside it.
The worker answers a page every 40 ms, and is timed from the batch's start to its end.

The safe cap is the fewest whole GiB under which the largest page was read in a trial. `auto` starts from an empty
history. Both batches have --retry-oom. Their time includes each job's start, and every rerun.
The documents are short, so that start is about half of a job. With more --pages it counts for less.

No process is ever signalled, so after Ctrl-C the batch still runs to its end. Exits with 1 if a job fails, answers
differ, the jobs together pass the room, or the wrong ones were MPS clients.
It needs PyTorch, torchvision and 16 cores, and for --plot matplotlib.
On the simulated driver no process slows another, so there the figures say nothing about speed.
"""

import contextlib
import json
import os
import random
import shlex
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import card, night_chart
from harness.daemons import daemons, have_ended
from harness.options import parser_for
from harness.paced import PAUSE, Figures, pooled, repeat
from harness.product import GPU_SHARE, MIB, ask, environment, scratch_folder, workload
from harness.search import is_same
from harness.steps import ONE_THREAD
from harness.workers import Worker, end

IS_SIMULATED = "SIMULATED_GPU" in os.environ
URGENT = 10
#: Seconds for which the worker is timed alone, and in one piece while a batch runs.
ALONE, PIECE = 6, 0.25
#: Multiples of A4's area.
ORDINARY, FOLD_OUTS = (0.5, 1, 1, 2), (16, 8)
TRIED_CAPS = range(2, 9)  # GiB
#: What is saved of each run's record in the history.
RUN_KEYS = (
    "started",
    "outcome",
    "cap",
    "peak",
    "needed",
    "waited_seconds",
    "run_seconds",
    "held_back_seconds",
)

Document = list[float]


def documents(options: Namespace) -> list[Document]:
    dice = random.Random(options.seed)
    made = [
        [dice.choice(ORDINARY)] * dice.randint(options.pages // 2, options.pages * 3 // 2)
        for _ in range(options.documents)
    ]
    for number, pages in enumerate(made[::4]):
        pages[dice.randrange(len(pages))] = FOLD_OUTS[number % len(FOLD_OUTS)]
    dice.shuffle(made)
    return made


def reading(seed: int, pages: Document) -> list[str]:
    return workload("document", "driver" if IS_SIMULATED else "torch", seed, *pages)


def settings(folder: Path, history: str) -> dict[str, str]:
    """All jobs share one ledger, as priorities need. With STRICT=false the caps hold, but no job is ever stopped."""
    environ = environment(folder, HISTORY=folder / f"{history}.db", STRICT="false") | ONE_THREAD
    # A pipe folder without a daemon keeps every job from one that the machine may have.
    return environ | {"CUDA_VISIBLE_DEVICES": "0", "CUDA_MPS_PIPE_DIRECTORY": str(folder / "no-daemon")}


def safe_cap(folder: Path) -> int:
    """GiB. The trials also fill the file cache for both batches."""

    def trial(cap: int) -> "subprocess.CompletedProcess[str]":
        argv = [
            GPU_SHARE,
            "run",
            "--memory",
            f"{cap}GiB",
            "--",
            *reading(1, [max(ORDINARY), max(FOLD_OUTS), 1]),
        ]
        return subprocess.run(argv, env=settings(folder, "trials"), capture_output=True, text=True)

    with ThreadPoolExecutor(len(TRIED_CAPS)) as pool:
        trials = dict(zip(TRIED_CAPS, pool.map(trial, TRIED_CAPS), strict=True))
    failed = [cap for cap, done in trials.items() if done.returncode]
    if (most := TRIED_CAPS[-1]) in failed:
        sys.exit(f"the largest page was not read even under {most} GiB:\n{trials[most].stderr[-3000:]}")
    cap = max(failed) + 1 if failed else TRIED_CAPS[0]
    print(f"the safe cap is {cap} GiB; caps that were too small for the largest page: {failed or 'none'}")
    return cap


def latency(answers: Figures, alone: Figures) -> dict[str, Any]:
    return {
        "median": answers.median,
        "slowest": answers.slowest,
        "answers": len(answers.times),
        "is_right": answers.is_like(alone),
    }


def spell(worker: Mapping[str, Any]) -> str:
    return "median {median:.1f} ms, 99th percentile {slowest:.1f} ms, of {answers} answers".format_map(worker)


def output_of(job: Mapping[str, Any]) -> Any:
    """What the job printed, or None if it failed."""
    log = Path(job["log"]).read_text(errors="replace") if job["log"] else ""
    if job["outcome"] != "succeeded":
        print(f"  the job on line {job['line']} was {job['outcome']}: {job['reason']}\n{log[-600:]}")
        return None
    for line in log.splitlines():
        if "time slices" in line:
            print(f"  line {job['line']}: {line}")
    return json.loads([line for line in log.splitlines() if line.startswith('{"')][-1])


class Night:
    def __init__(self, folder: Path, worker: Worker, alone: Figures, options: Namespace) -> None:
        self.folder, self.worker, self.alone, self.options = folder, worker, alone, options
        self.documents, self.list = documents(options), folder / "documents.txt"
        lines = (shlex.join(reading(seed, pages)) for seed, pages in enumerate(self.documents, 1))
        self.list.write_text("\n".join(lines))

    def run(self, name: str, flags: list[str]) -> tuple[Any, Figures, card.Peak]:
        """The batch's summary, and what was seen meanwhile.

        The batch has its own session and writes to files, so it runs to its end whatever becomes of this process.
        """
        output, errors, logs = (self.folder / f"{name}.{ending}" for ending in ("json", "errors", "logs"))
        argv = [GPU_SHARE, "run", "--memory", f"{self.options.room}GiB", "--"]
        argv += ["env", f"GPU_SHARE_HISTORY={self.folder / name}.db", GPU_SHARE, "batch", str(self.list)]
        argv += [*flags, "--retry-oom", f"-j{self.options.width}", "--json", f"--logs={logs}"]
        with output.open("w") as stdout, errors.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            batch = subprocess.Popen(
                argv, env=settings(self.folder, "rooms"), start_new_session=True, **streams
            )
        try:
            peak = card.Peak(lambda: [batch.pid], interval=0.1)
            pieces = [repeat(self.worker, PIECE, PAUSE)]
            while batch.poll() is None:
                pieces.append(repeat(self.worker, PIECE, PAUSE))
            peak.wanted.clear()
        finally:
            batch.wait()
        if not output.stat().st_size:
            sys.exit(f"the batch did not run:\n{errors.read_text()[-3000:]}")
        return json.loads(output.read_text()), pooled(pieces), peak

    def batch(self, name: str, flags: list[str], priority: int) -> dict[str, Any]:
        """Its figures, with the worker at this priority."""
        environ, earlier = settings(self.folder, name), daemons()
        order = [GPU_SHARE, "set", "--label", self.worker.label, f"--priority={priority}"]
        subprocess.run(order, env=environ, check=True, stdout=subprocess.DEVNULL)
        print(f"\n{' '.join(flags)}, with the worker at priority {priority}")
        try:
            summary, answers, peak = self.run(name, flags)
        finally:
            has_daemon_ended = have_ended(earlier)
        jobs = sorted(summary["jobs"], key=lambda job: job["line"])
        outputs = list(map(output_of, jobs))
        pages = sum(len(self.documents[job["line"] - 1]) for job in jobs if job["outcome"] == "succeeded")
        runs = ask(environ, "history", "--limit", "0")["jobs"]
        found = {
            "seconds": summary["seconds"],
            "pages_an_hour": pages / summary["seconds"] * 3600,
            "worker": latency(answers, self.alone),
            "succeeded": summary["succeeded"],
            "reruns": sum(max(job["attempts"] - 1, 0) for job in jobs),
            "clients": sum(output["is_mps_client"] for output in outputs if output),
            "peak": peak.size // MIB,
            "at_once": peak.processes,
            "has_daemon_ended": has_daemon_ended,
            "answers": [output and output["answers"] for output in outputs],
            "runs": [{key: run[key] for key in RUN_KEYS} for run in runs],
        }
        report(found, len(self.documents), self.options.room)
        return found


def report(batch: Mapping[str, Any], jobs: int, room: int) -> None:
    print(f"  {batch['pages_an_hour']:,.0f} pages an hour; the batch took {batch['seconds']:.1f} s")
    print(f"  the worker: {spell(batch['worker'])}")
    print(
        f"  {batch['succeeded']} of {jobs} jobs succeeded, {batch['clients']} as MPS clients; {batch['reruns']} reruns"
    )
    print(f"  up to {batch['at_once']} on the card at once, with {batch['peak']:,} of {room * 1024:,} MiB")
    waited, held = (
        sum(run[key] or 0 for run in batch["runs"]) for key in ("waited_seconds", "held_back_seconds")
    )
    print(f"  in all, they waited {waited:.1f} s for room, and were held back for {held:.1f} s")
    if needs := sorted(run["needed"] // MIB for run in batch["runs"] if run["needed"]):
        print(f"  the median job needed {needs[len(needs) // 2]:,} MiB, and the neediest {needs[-1]:,}")


def agree(ours: Mapping[str, list[float]] | None, theirs: Mapping[str, list[float]] | None) -> bool:
    """Whether both jobs succeeded, and each model gave the same numbers for each page."""
    return bool(
        ours and theirs and all(is_same({"numbers": ours[m]}, {"numbers": theirs[m]}) for m in theirs)
    )


def compare(figures: Mapping[str, Any]) -> list[str]:
    """Print the verdict, and return the faults."""
    auto, safe, alone, jobs = (figures[key] for key in ("auto", "safe", "alone", "documents"))
    same = sum(map(agree, auto["answers"], safe["answers"]))
    print(f"\n{same} of {jobs} documents have the same answers in both batches")
    print(
        f"auto, --mps and a priority give {auto['pages_an_hour'] / (safe['pages_an_hour'] or 1):.2f}x the pages an hour"
    )
    print(
        f"the worker's 99th percentile is {auto['worker']['slowest'] / alone['slowest']:.2f}x its own, "
        f"against {safe['worker']['slowest'] / alone['slowest']:.2f}x with time slices"
    )
    checks = {
        "a job has failed, or its answers differ": same == jobs,
        "the worker's answers differ": auto["worker"]["is_right"] and safe["worker"]["is_right"],
        "the jobs have passed the room": max(auto["peak"], safe["peak"]) <= figures["room"] * 1024,
        "the wrong jobs were MPS clients": (auto["clients"], safe["clients"]) == (auto["succeeded"], 0),
        "the MPS daemon has not ended": auto["has_daemon_ended"],
    }
    return [fault for fault, holds in checks.items() if not holds]


def measure(folder: Path, options: Namespace) -> Iterator[tuple[str, Any]]:
    """Each figure as soon as it is known. The batch under MPS goes first, so that a run cut short kills no client."""
    program = workload("paced", "simulated_page" if IS_SIMULATED else "page")
    argv = [GPU_SHARE, "run", "--memory", "2GiB", "--label", "urgent", "--", *program]
    worker = Worker(argv, settings(folder, "worker"), "urgent")
    try:
        yield "safe_cap", (cap := safe_cap(folder))
        worker.started()
        night = Night(folder, worker, repeat(worker, ALONE, PAUSE), options)
        yield "pages", sum(map(len, night.documents))
        yield "alone", (alone := latency(night.alone, night.alone))
        print(f"the worker alone: {spell(alone)}")
        yield "auto", night.batch("auto", ["--memory", "auto", "--mps"], URGENT)
        yield "safe", night.batch("safe", ["--memory", f"{cap}GiB"], 0)
    finally:
        end([worker])


def main() -> str | None:
    parser = parser_for(__doc__)
    parser.add_argument("--documents", type=int, default=20)
    parser.add_argument("--pages", type=int, default=50, help="of an average document")
    parser.add_argument("--room", type=int, default=24, metavar="GIB")
    parser.add_argument("--width", type=int, default=12, help="the most jobs at once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the chart")
    parser.add_argument(
        "--saved", type=Path, metavar="FILE", help="measure nothing, and use what --json has saved"
    )
    options = parser.parse_args()
    if options.documents < 1 or options.pages < 2 or options.width < 1:
        parser.error("--documents and --width must be at least 1, and --pages at least 2")
    if options.saved:
        figures = json.loads(options.saved.read_text())
        if "safe" not in figures:
            parser.error(f"{options.saved} is not from a run that reached its end; run the benchmark again")
    else:
        figures = {"card": card.description()} | {
            name: getattr(options, name) for name in ("documents", "room", "width", "seed")
        }
        print("{card}: {documents} documents in {room} GiB, at most {width} at once".format_map(figures))
        with scratch_folder() as folder, contextlib.closing(measure(folder, options)) as found:
            for name, value in found:
                figures[name] = value
                if options.json:
                    options.json.write_text(json.dumps(figures))
    faults = compare(figures)
    if options.plot:
        night_chart.draw(figures, options.plot)
    return "; ".join(faults) or None


if __name__ == "__main__":
    sys.exit(main())
