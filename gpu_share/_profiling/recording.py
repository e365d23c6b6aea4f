"""Runs a command, or just watches the cards, and keeps the record on disk up to date meanwhile."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from gpu_share import _caps, _devices, _process, _settings
from gpu_share._errors import GpuShareError
from gpu_share._log import log
from gpu_share._profiling import agent, record_file, tree
from gpu_share._profiling.record import Gpu, Record
from gpu_share._profiling.sampler import Sampler
from gpu_share._profiling.series import keep_within_budget, to_mib
from gpu_share._sizes import MIB

_SAVE_SECONDS = 1.0
# A long record takes longer to write, so it is written less often: this share of one core at most.
_SAVE_SHARE = 0.02


@dataclass(frozen=True)
class Plan:
    """What to record. With no command, it lasts `seconds`, or until a signal."""

    command: list[str]
    interval_ms: int = 20
    whole_card: bool = False
    tensors: bool = False
    seconds: float | None = None
    stdout_to_stderr: bool = False


class NotStartedError(GpuShareError):
    """The command could not be started. `status` is what a shell would exit with."""

    def __init__(self, command: str, error: OSError) -> None:
        super().__init__(f"cannot run {command!r}: {error.strerror}; check its name, its mode and PATH")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


def record(plan: Plan, path: Path | None, environ: Mapping[str, str]) -> Record:
    """Record until the command ends. `path` holds a valid record from the first sample on."""
    settings = _settings.load(program=_process.program_name(plan.command), environ=environ)
    # All of them, since a workflow may choose its cards itself.
    cards = [card for card in _devices.everything() if not card.problem]
    if not (cards or plan.command):
        raise GpuShareError("there is no GPU to watch; `gpu-share devices` says what was found")
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    result = Record(plan.command, started, plan.interval_ms, plan.whole_card, plan.tensors)
    result.gpus = [_gpu(card, settings.overhead) for card in cards]
    with (
        tempfile.NamedTemporaryFile(prefix="gpu-share-profile-") as channel,
        tree.adopting_orphans(),
        _Job(plan) as job,
    ):
        sampler, saver = Sampler(result, cards), _Saver(result, path)
        sampler.sample()
        job.start({**environ, **_agent_variables(plan, channel.name)}, sampler)
        for _ in _ticks(plan.interval_ms / 1000):
            ended = job.has_ended()
            sampler.sample()
            _listen(channel.file, sampler)
            if ended:
                break
            saver.tick()
        result.finished, result.exit_status, result.interrupted_by = True, job.status, job.interrupted_by
        result.configured_caps_mib = _configured_caps(result, cards, environ)
        saver.finish()
    return result


def _gpu(card: _devices.Card, overhead: int | None) -> Gpu:
    held_back = _caps.estimate_overhead(card) if overhead is None else overhead
    return Gpu(card.uuid, card.name, card.total and card.total // MIB, to_mib(held_back))


def _agent_variables(plan: Plan, channel: str) -> dict[str, str]:
    return {
        agent.CHANNEL: channel,
        agent.INTERVAL: str(plan.interval_ms / 1000),
        agent.TENSORS: "1" if plan.tensors else "",
    }


def _ticks(interval: float) -> Iterator[None]:
    due = time.monotonic()
    while True:
        yield
        due = max(due + interval, time.monotonic())
        time.sleep(max(0, due - time.monotonic()))


def _listen(channel: IO[bytes], sampler: Sampler) -> None:
    for line in channel.readlines():
        if not line.endswith(b"\n"):  # still being written
            channel.seek(-len(line), os.SEEK_CUR)
            return
        with contextlib.suppress(ValueError, KeyError):  # cut short by a kill or a full disk
            sampler.hear(json.loads(line))


def _configured_caps(
    result: Record, cards: list[_devices.Card], environ: Mapping[str, str]
) -> dict[str, int]:
    """The cap that the settings give each program on the cards that it used."""
    caps: dict[str, int] = {}
    visible = _devices.visible(environ) if cards else []
    for program, processes in result.programs().items():
        used = {uuid for process in processes for uuid in process.gpu}
        # A cap that cannot be worked out is the program's error to report; here it is only a line on a plot.
        with contextlib.suppress(GpuShareError):
            for index, card in enumerate(visible):
                if card.uuid in used:
                    cap = _caps.cap(_settings.load(program=program, environ=environ), index, card)
                    if cap is not None:
                        caps[program] = max(caps.get(program, 0), cap.size // MIB)
    return caps


class _Job:
    """The command. While it runs, signals are its to answer: we record until it has ended."""

    def __init__(self, plan: Plan) -> None:
        self.status: int | None = None
        self.interrupted_by: int | None = None
        self._plan = plan
        self._child: subprocess.Popen[bytes] | None = None
        self._deadline = time.monotonic() + (plan.seconds or float("inf"))
        self._signal: int | None = None

    def __enter__(self) -> "_Job":
        numbers = (
            signal.SIGINT,
            signal.SIGTERM,
            signal.SIGHUP,
            signal.SIGQUIT,
            signal.SIGUSR1,
            signal.SIGUSR2,
        )
        # One that is ignored, as under nohup, must stay ignored for the command too.
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, self._on_signal) for number in heeded}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, environ: Mapping[str, str], sampler: Sampler) -> None:
        command = self._plan.command
        if not command:
            return
        try:
            stdout = sys.stderr if self._plan.stdout_to_stderr else None
            self._child = subprocess.Popen(command, env=environ, stdout=stdout, close_fds=False)
        except OSError as error:
            raise NotStartedError(command[0], error) from None
        sampler.admit(self._child.pid, name=tree.name_of(command))
        if self._signal is not None:
            self._child.send_signal(self._signal)

    def has_ended(self) -> bool:
        if self._child is None:
            return self._signal is not None or time.monotonic() >= self._deadline
        self._reap_orphans(self._child.pid)
        if (code := self._child.poll()) is not None:
            self.status = code if code >= 0 else 128 - code
        return self.status is not None

    def _reap_orphans(self, child: int) -> None:
        with contextlib.suppress(ChildProcessError, AttributeError):  # macOS has no waitid, and no orphans
            while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and (
                ended.si_pid != child
            ):
                os.waitpid(ended.si_pid, 0)

    def _on_signal(self, number: int, frame: Any) -> None:
        repeated, self._signal = self._signal == number, number
        if self._plan.command and number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.interrupted_by = number
        # The terminal has sent Ctrl-C to the whole group, and many programs read a second as "stop at once".
        # One from `kill` looks the same, so a repeat is always passed on.
        from_keyboard = number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()
        if self._child is not None and (repeated or not from_keyboard):
            self._child.send_signal(number)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class _Saver:
    """Writes the record now and then, on a thread so that sampling goes on."""

    def __init__(self, result: Record, path: Path | None) -> None:
        self._result = result
        self._path = path
        self._due = 0.0
        self._thread: threading.Thread | None = None
        self._warned = False

    def tick(self) -> None:
        started = time.monotonic()
        if started >= self._due:
            self._due = float("inf")
            keep_within_budget(self._result.series())
            self._thread = threading.Thread(
                target=self._save, args=(record_file.document(self._result), started)
            )
            self._thread.start()

    def finish(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self._warned = False
        self._save(record_file.document(self._result), time.monotonic())

    def _save(self, document: dict[str, Any], started: float) -> None:
        try:
            if self._path is not None:
                record_file.save(document, self._path)
        except GpuShareError as error:  # a full disk must not end the job, nor hide its summary
            if not self._warned:
                log.warning("%s", error)
            self._warned = True
        self._due = started + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVE_SHARE)
