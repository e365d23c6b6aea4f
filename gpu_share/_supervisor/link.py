"""Starting a supervisor, talking to it, and replacing it if it is killed or stopped.

A launcher's orders are lines of JSON on the supervisor's stdin, and the answers are lines on its stdout:

    ["watch", FOLDER]               supervise this job; there is no answer
    ["finish", FOLDER, ENDING]      its first process has ended; the answer is the job's `Outcome`
    ["ping"]                        answered once all earlier orders have been carried out
"""

import contextlib
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from gpu_share import _env
from gpu_share._log import log
from gpu_share._os import detached, proc
from gpu_share._os.tree import send_signal
from gpu_share._supervisor import description, lock, start
from gpu_share._supervisor.outcome import FirstProcessEnding, Outcome

#: How often a launcher looks whether its supervisor works.
CHECK_SECONDS = 0.5

_ANSWER_SECONDS = 120  # a cold interpreter on a network file system is slow
_MOST_TRIES = 3


def command() -> tuple[str, ...]:
    """What the guard runs to start a supervisor. It is empty where this program has no Python to run."""
    return tuple(detached.python(start.__name__))


def start_own(folder: str, *, is_urgent: bool) -> None:
    """Start the supervisor of the job that this process is, without waiting for it. Raises OSError."""
    arguments = (start.OWN,) if is_urgent else (start.OWN, start.UNHURRIED, str(os.getpid()))
    detached.start(start.__name__, *arguments, stderr=2, variables={_env.SUPERVISED: folder}, waits=False)


def revive(folder: str, stderr: int | None = None) -> None:
    """Give a job a new supervisor if its own is dead or stopped. Raises OSError."""
    detached.start(start.__name__, stderr=stderr, variables={_env.SUPERVISED: folder})


def dismiss(folder: str) -> None:
    """End the supervision of a job. A supervisor that is only starting finds no description, and ends by itself."""
    description.remove(folder)
    if supervisor := lock.holder(folder):
        send_signal(supervisor, signal.SIGKILL)


def keep_own(folder: str, restore: Callable[[], object]) -> None:
    """From now on, replace that supervisor if it fails. The guard does so too, but only once CUDA has started."""

    def keep() -> None:
        misses = 0
        while misses <= _MOST_TRIES:
            time.sleep(CHECK_SECONDS)
            misses = 0 if lock.is_working(folder) else misses + 1
            # One miss means little: a supervisor that is starting, or is restoring its folder, has no lock either.
            if misses > 1:
                with contextlib.suppress(OSError):
                    restore()
                    revive(folder, stderr=2)
        log.error("the job's supervisor has ended, and a new one cannot be started under %s", sys.executable)

    threading.Thread(target=keep, name="gpu-share", daemon=True).start()


class SupervisorLink:
    """A launcher's supervisor. Making it waits until the supervisor is ready, and raises OSError if it never is.

    `own_folder` is for a program that is its own job, and must know that it is watched before it goes on.
    """

    def __init__(self, own_folder: str = "", connection: tuple[str, int, int] | None = None) -> None:
        #: By folder, what writes a job's description, and puts back any of its files that have been removed.
        self._jobs: dict[str, Callable[[], None]] = {}
        #: The folders whose locks the supervisor has not yet been seen to hold.
        self._unconfirmed: set[str] = set()
        self._identity, self._orders, self._answers = connection or ("", -1, -1)
        self._next_check, self._failures = 0.0, 0
        if not connection:
            self._start(own_folder)

    @property
    def connection(self) -> tuple[str, int, int]:
        """The supervisor's identity and our two descriptors, with which the link can be made again after an exec."""
        return self._identity, self._orders, self._answers

    def watch(self, folder: str, restore: Callable[[], None]) -> None:
        """Have a job supervised. `restore` puts in its folder all that a supervisor needs."""
        self._jobs[folder] = restore
        self._hand_over(folder)

    def finish(self, folder: str, ending: FirstProcessEnding) -> Outcome | None:
        """The supervisor's answer to the end of a job's first process, or None if there is no supervisor."""
        try:
            for _ in range(_MOST_TRIES):
                with contextlib.suppress(OSError):
                    answer = self._ask("finish", folder, ending)
                    return Outcome.decode(answer) if answer else None
                self._replace()
            return None
        finally:
            self._jobs.pop(folder, None)
            self._unconfirmed.discard(folder)

    def keep(self) -> None:
        """Replace the supervisor if it is dead or stopped. Call this at least every CHECK_SECONDS."""
        if time.monotonic() >= self._next_check:
            if not self._is_working():
                self._replace()
            # A job may remove its folder before the supervisor has read it.
            self._unconfirmed = {folder for folder in self._unconfirmed if not lock.is_working(folder)}
            for folder in self._unconfirmed:
                self._hand_over(folder)
            self._next_check = time.monotonic() + CHECK_SECONDS * 0.9 * 2 ** min(self._failures, 6)

    def close(self) -> None:
        """The supervisor goes on for as long as any of its jobs has a process left."""
        for descriptor in (self._orders, self._answers):
            if descriptor >= 0:
                os.close(descriptor)
        self._orders = self._answers = -1

    def _start(self, own_folder: str = "") -> None:
        their_stdin, self._orders = os.pipe()
        self._answers, their_stdout = os.pipe()
        try:
            try:
                detached.start(
                    start.__name__,
                    *((start.LINKED, start.OWN) if own_folder else (start.LINKED,)),
                    stdin=their_stdin,
                    stdout=their_stdout,
                    stderr=2,
                    variables={_env.SUPERVISED: own_folder},
                )
            finally:
                os.close(their_stdin)
                os.close(their_stdout)
            self._identity = os.read(self._answers, 64).decode().strip()
            self._ask("ping")
        except OSError:
            self._kill()
            raise

    def _replace(self) -> None:
        self._kill()
        try:
            self._start()
        except OSError as error:
            self._failures += 1
            if self._failures == _MOST_TRIES:
                log.error("the supervisor has ended, and a new one cannot be started: %s", error)
            return
        self._failures = 0
        for folder in self._jobs:
            self._hand_over(folder)

    def _hand_over(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # `keep` tries again
            self._jobs[folder]()
        self._unconfirmed.add(folder)
        self._send("watch", folder)

    def _kill(self) -> None:
        if process := self._process():
            send_signal(process, signal.SIGKILL)
        self._identity = ""
        self.close()

    def _process(self) -> proc.Process | None:
        found = proc.process(proc.pid_of(self._identity)) if self._identity else None
        return found if found and found.identity == self._identity else None

    def _is_working(self) -> bool:
        process = self._process()
        return bool(process and not process.is_stopped)

    def _send(self, *order: object) -> None:
        with contextlib.suppress(OSError):  # `keep` or the wait for an answer finds out that it has gone
            os.write(self._orders, json.dumps(order).encode() + b"\n")

    def _ask(self, *order: object) -> Any:
        """Raises OSError if the supervisor dies, is stopped or stays silent."""
        self._send(*order)
        answer, deadline = b"", time.monotonic() + _ANSWER_SECONDS
        while self._answers >= 0 and time.monotonic() < deadline:
            poll = select.poll()
            poll.register(self._answers, select.POLLIN)
            if poll.poll(CHECK_SECONDS * 1000):
                answer += (more := os.read(self._answers, 1 << 16))
                if answer.endswith(b"\n"):
                    return json.loads(answer)
                if not more:
                    break
            elif not self._is_working():
                break
        raise OSError(f"the supervisor does not answer under {sys.executable}")
