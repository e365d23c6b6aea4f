"""Runs a program on the first GPU, bare, under gpu-share or under a peer, and sees what NVML shows for it."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from pathlib import Path
from typing import Any

import pynvml
from watching import environment

from gpu_share._sizes import MIB, parse_limit
from gpu_share_adapters import guard

# "guard" is the library alone, as a program without an adapter has it; "gpu-share" is `gpu-share run`,
# "lean" is that with LEAN_CONTEXT, and "idle=trim" has the gate count every call.
BARE, PEER, GUARD, PRODUCT, LEAN, RESTING = "bare", "peer", "guard", "gpu-share", "lean", "idle=trim"
_PACKAGES = ("torch", "tensorflow", "keras", "jax", "cupy", "onnxruntime", "kraken", "rapidocr", "nvidia-cu")
_PEER_HELP = """the environment that puts a peer in front of the driver, as in
'LD_PRELOAD=/path/peer.so ITS_LIMIT={mib}m ITS_FILE={file}';
{mib} becomes the cap and {file} a path of that run's own"""


@dataclass(frozen=True)
class Case:
    name: str
    mode: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    cap: int = 2048  # MiB
    seconds: int = 120


@dataclass(frozen=True)
class Result:
    status: int
    peak: int  # MiB, or 0 if nobody watched
    answer: dict[str, Any]  # the JSON that it printed last
    errors: str

    @property
    def end(self) -> str:
        return f"exit status {self.status}" if self.status else str(self.answer.get("end", ""))


class Sampler(threading.Thread):
    """The peak of what NVML shows for each session: a case's process and all its descendants."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.peaks: Counter[int] = Counter()
        self.done = threading.Event()

    def run(self) -> None:
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        while not self.done.wait(0.01):
            now: Counter[int] = Counter()
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                with contextlib.suppress(ProcessLookupError):
                    now[os.getsid(process.pid)] += process.usedGpuMemory or 0
            self.peaks |= now


class Bench:
    def __init__(
        self, folder: Path, peer: str | None = None, workers: int = 1, log: Path | None = None
    ) -> None:
        self.folder, self.peer, self.workers, self._log = folder, peer, workers, log
        self._places, self._sampler = threading.Semaphore(workers), Sampler()

    def modes(self, *wanted: str) -> list[str]:
        return [mode for mode in wanted if mode != PEER or self.peer]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Sample peaks. Nothing is timed meanwhile, since NVML and CUDA share the driver's locks."""
        pynvml.nvmlInit()
        self._sampler = Sampler()
        self._sampler.start()
        try:
            yield
        finally:
            self._sampler.done.set()
            self._sampler.join()

    def prepared(self, case: Case) -> tuple[list[str], dict[str, str]]:
        environ = environment(case.variables)
        if case.mode in (PRODUCT, LEAN, RESTING):
            environ |= {
                "GPU_SHARE_STATE_DIR": str(self.folder / "state"),
                "XDG_STATE_HOME": str(self.folder),
                "GPU_SHARE_STRICT": "true",
                "GPU_SHARE_LEAN_CONTEXT": str(case.mode == LEAN),
                "GPU_SHARE_IDLE": "trim" if case.mode == RESTING else "keep",
            }
            run = [sys.executable, "-m", "gpu_share", "run", "--memory", f"{case.cap}MiB", "--"]
            return [*run, *case.command], environ
        if case.mode == GUARD:
            guard.start_job(parse_limit(f"{case.cap}MiB"), environ)
            command = case.command
            if command[0] == sys.executable:  # -S keeps out the start-up hook, and with it the adapters
                command = [command[0], "-S", *command[1:]]
                environ["PYTHONPATH"] = os.pathsep.join(sys.path[1:])
            return command, guard.environment(guard.Config(), environ)
        for word in shlex.split(self.peer or "") if case.mode == PEER else ():
            name, _, value = word.format(mib=case.cap, file=self.folder / uuid.uuid4().hex).partition("=")
            environ[name] = value
        return case.command, environ

    def run(self, case: Case) -> Result:
        """Waits for one of the `workers` places."""
        command, environ = self.prepared(case)
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
        with self._places, subprocess.Popen(command, env=environ, start_new_session=True, **pipes) as process:
            began = time.monotonic()
            try:
                output, errors = process.communicate(timeout=case.seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGTERM)
                output, errors = process.communicate()
                errors += f"\nnot done in {case.seconds} s"
        answers = [line for line in output.splitlines() if line.startswith('{"')]
        answer = json.loads(answers[-1]) if answers else {}
        result = Result(process.returncode, self._sampler.peaks[process.pid] // MIB, answer, errors[-4000:])
        if self._log:
            with self._log.open("a") as log:
                log.write(
                    json.dumps(asdict(case) | asdict(result) | {"took": time.monotonic() - began}) + "\n"
                )
        return result

    def logged(self) -> dict[tuple[str, str, int], Result]:
        """The results in the log, by name, mode and cap."""
        runs = map(json.loads, self._log.read_text().splitlines() if self._log and self._log.exists() else ())
        names = [each.name for each in fields(Result)]
        return {
            (run["name"], run["mode"], run["cap"]): Result(*(run[name] for name in names)) for run in runs
        }

    def side_by_side(self, work: Callable[[Case], Any], cases: list[Case]) -> list[Any]:
        """A peer may find its process in NVML by watching for a new one, so nothing else starts beside it."""
        done = {}
        with self.watching(), ThreadPoolExecutor(len(cases) or 1) as pool:
            for is_peer in (False, True):
                places = [place for place, case in enumerate(cases) if (case.mode == PEER) == is_peer]
                done |= dict(zip(places, pool.map(work, [cases[place] for place in places]), strict=True))
        return [done[place] for place in range(len(cases))]


def show_peaks(cases: list[Case], results: list[Result]) -> None:
    for case, result in zip(cases, results, strict=True):
        print(f"{case.name:38} {case.mode:10} {result.peak:6,} of {case.cap:,} MiB  {result.end}")
        if result.status:
            print(f"    ...{' '.join(result.errors.split())[-300:]}")


def parser_for(description: str | None, parts: Mapping[str, object]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    parser.add_argument("--peer", help=_PEER_HELP)
    parser.add_argument("--workers", type=int, default=12, help="untimed cases at once, each of up to 6 GiB")
    parser.add_argument("--log", type=Path, help="a file that gets a line of JSON for each run")
    return parser


def run_parts(parser: argparse.ArgumentParser, parts: Mapping[str, Callable[[Bench, Any], None]]) -> None:
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    pynvml.nvmlInit()
    print(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)), pynvml.nvmlSystemGetDriverVersion())
    versions = {
        each.name.lower().replace("_", "-"): each.version for each in [*metadata.distributions()][::-1]
    }
    print(", ".join(f"{name} {versions[name]}" for name in sorted(versions) if name.startswith(_PACKAGES)))
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            print(f"\n{name}", flush=True)
            parts[name](Bench(Path(folder), options.peer, options.workers, options.log), options)
