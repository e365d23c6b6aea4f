"""Runs a command, or just watches the cards, and keeps the record on disk up to date meanwhile."""

import contextlib
import json
import os
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from gpu_share import _caps, _devices, _env, _process, _settings
from gpu_share._devices import sampling
from gpu_share._errors import GpuShareError
from gpu_share._job.admit import admit
from gpu_share._job.signals import Signals
from gpu_share._job.spec import JobSpec
from gpu_share._log import log
from gpu_share._page import members
from gpu_share._profiling import record_file
from gpu_share._profiling.record import Gpu, ProfileRecord, Refusal
from gpu_share._profiling.recorder import ProfileRecorder
from gpu_share._profiling.series import keep_within_budget, to_mib
from gpu_share._sizes import MIB
from gpu_share._supervisor.outcome import Outcome
from gpu_share_adapters.guard import Unavailable, _files

_SAVE_SECONDS = 1.0
# A long record takes longer to write, so it is written less often: this share of one core at most.
_SAVE_SHARE = 0.02


@dataclass(frozen=True)
class ProfilePlan:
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


class NotSavedError(GpuShareError):
    """The run is over, and its `record` could not be written."""

    def __init__(self, result: ProfileRecord, error: GpuShareError) -> None:
        super().__init__(f"{error}; make room, or name another file with --record")
        self.record = result


def record(plan: ProfilePlan, path: Path | None, environ: Mapping[str, str]) -> ProfileRecord:
    """Record until the command ends. `path` holds a valid record from the first sample on."""
    settings = _settings.load(program=_process.program_name(plan.command), environ=environ)
    cards = sampling.usable_cards()
    if not (cards or plan.command):
        raise GpuShareError("there is no GPU to watch; `gpu-share devices` says what was found")
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    result = ProfileRecord(plan.command, started, plan.interval_ms, plan.whole_card, plan.tensors)
    result.gpus = [_gpu(card, settings, environ) for card in cards]
    with _channel() as channel:
        recorder, saver = ProfileRecorder(result, cards), _Saver(result, path)

        def note(sample: sampling.Sample) -> None:
            recorder.note(sample)
            _listen(channel.file, recorder)
            saver.tick()

        recorder.note(sampling.sample())
        if plan.command:
            variables = {**environ, **_agent_variables(plan, channel.name)}
            has_request = bool(settings.memory_request and settings.reserve)
            spec = JobSpec(
                settings, shlex.join(plan.command), variables, reserve=has_request, always_guarded=True
            )
            _conclude(result, _run(plan, spec, recorder, note))
        else:
            _watch_cards(plan, note)
        result.finished, result.configured_caps_mib = True, _configured_caps(result, cards, environ)
        saver.finish()
    return result


def _run(
    plan: ProfilePlan, spec: JobSpec, recorder: ProfileRecorder, note: Callable[[sampling.Sample], None]
) -> Outcome:
    """Signals are the command's to answer: we record until it has ended."""
    with admit(spec) as job:

        def note_with_counts(sample: sampling.Sample) -> None:
            note(sample)
            recorder.note_counts(members.read(job.page.descriptor) if job.page else ())

        try:
            child = job.spawn(
                plan.command, foreground=True, stdout=sys.stderr if plan.stdout_to_stderr else None
            )
            recorder.admit(child.pid, command=plan.command)
            outcome = job.running.wait(sampling.Sampler(note_with_counts, plan.interval_ms / 1000).tick)
            note_with_counts(sampling.sample())
            recorder.add_missed_peaks()
            return outcome
        except OSError as error:
            raise NotStartedError(plan.command[0], error) from None
        finally:
            job.restore_signals()


def _conclude(result: ProfileRecord, outcome: Outcome) -> None:
    result.exit_status = outcome.status if outcome.status >= 0 else 128 - outcome.status
    result.interrupted_by = outcome.interrupted_by
    if outcome.refused_by:
        result.refusal = Refusal(to_mib(outcome.refused_by.cap), outcome.refused_by.source)


def _channel() -> "tempfile._TemporaryFileWrapper[bytes]":
    try:
        return tempfile.NamedTemporaryFile(prefix="gpu-share-profile-")
    except OSError as error:
        raise GpuShareError(
            f"cannot make a temporary file: {error.strerror}; make room, or set TMPDIR"
        ) from None


def _watch_cards(plan: ProfilePlan, note: Callable[[sampling.Sample], None]) -> None:
    signals, sampler = Signals(), sampling.Sampler(note, plan.interval_ms / 1000)
    deadline = time.monotonic() + (plan.seconds or float("inf"))
    signals.block()
    try:
        while signals.interrupted_by is None and time.monotonic() < deadline:
            signals.relay(None, sampler.tick())
        note(sampling.sample())
    finally:
        signals.restore()


def _gpu(card: _devices.Card, settings: _settings.Settings, environ: Mapping[str, str]) -> Gpu:
    measured = _caps.is_measured(settings, card) and _has_guard(environ)
    overhead = _caps.overhead(settings, card, measured=measured)
    stacks = None if not measured else 0 if settings.lean_context else _caps.stacks(card) // MIB
    return Gpu(card.uuid, card.name, card.total and card.total // MIB, to_mib(overhead), stacks_mib=stacks)


def _has_guard(environ: Mapping[str, str]) -> bool:
    try:
        return bool(_files.files(environ))
    except Unavailable:
        return False


def _agent_variables(plan: ProfilePlan, channel: str) -> dict[str, str]:
    return {
        _env.PROFILE: channel,
        _env.PROFILE_INTERVAL: str(plan.interval_ms / 1000),
        _env.PROFILE_TENSORS: "1" if plan.tensors else "",
    }


def _listen(channel: IO[bytes], recorder: ProfileRecorder) -> None:
    for line in channel.readlines():
        if not line.endswith(b"\n"):  # still being written
            channel.seek(-len(line), os.SEEK_CUR)
            return
        with contextlib.suppress(ValueError, KeyError):  # cut short by a kill or a full disk
            recorder.hear(json.loads(line))


def _configured_caps(
    result: ProfileRecord, cards: list[_devices.Card], environ: Mapping[str, str]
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


class _Saver:
    """Writes the record now and then, on a thread so that sampling goes on."""

    def __init__(self, result: ProfileRecord, path: Path | None) -> None:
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
        try:
            if self._path is not None:
                record_file.save(record_file.document(self._result), self._path)
        except GpuShareError as error:
            raise NotSavedError(self._result, error) from None

    def _save(self, document: dict[str, Any], started: float) -> None:
        try:
            if self._path is not None:
                record_file.save(document, self._path)
        except GpuShareError as error:  # a full disk must not end the job
            if not self._warned:
                log.warning("%s", error)
            self._warned = True
        self._due = started + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVE_SHARE)
