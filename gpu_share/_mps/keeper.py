"""The helper beside a private daemon. It belongs to no job, so it ends the daemon however the last job has ended."""

import contextlib
import os
import signal
import subprocess
import time

from gpu_share._mps.daemon import CONTROL_LOG, CURRENT, SERVER_LOG, START_LOG, Daemon, locking, log_size
from gpu_share._os import detached, mps, proc, tree
from gpu_share._page import folder as pages

#: A server's start is CUDA's, which is slow on a card without persistence mode.
STARTING_SECONDS = 30.0

_STEP_SECONDS = 0.25
# The next job of a batch comes within this time, and is spared a new server.
_LINGER_SECONDS = 2.0
# The server logs every event, so it is asked when its log has grown, and otherwise only this often.
_ASKING_SECONDS = 10.0
# `quit` returns when the server has ended, which is as slow as its start. The daemon itself then exits at once.
_EXITING_SECONDS = 2.0


def main(folder: str, card: str = "") -> None:
    """With a `card`, start the daemon first. Without one, take over from a keeper that was killed."""
    daemon = Daemon(folder)
    with detached.detaching():
        lock, seats = daemon.become_keeper(), daemon.open_seats()
        tree.adopt_orphans()  # the daemon stays below a helper, and so is never taken for a job's process
        if card and lock is not None:
            try:
                daemon.note_server(_start(daemon, card))
            except OSError as error:
                daemon.note_failure(str(error))
    if lock is not None:
        _serve(daemon, seats)
        _end(daemon)
    os._exit(0)


def _start(daemon: Daemon, card: str) -> str:
    """The server's identity. It is started at once, so that the ledger sees its memory. Raises OSError."""
    deadline = time.monotonic() + STARTING_SECONDS
    variables = mps.environment(daemon.folder) | {mps.LOG_FOLDER: daemon.folder, "CUDA_VISIBLE_DEVICES": card}
    with open(daemon.path(START_LOG), "wb") as log, contextlib.suppress(subprocess.TimeoutExpired):
        if subprocess.call(
            [mps.PROGRAM, "-d"],
            env=variables,
            stdout=log,
            stderr=log,
            preexec_fn=_heed_signals,
            timeout=STARTING_SECONDS,
        ):
            raise OSError(f"{mps.PROGRAM} -d has failed: {daemon.last_words(START_LOG, CONTROL_LOG)}")
    mps.ask(daemon.folder, f"start_server -uid {os.geteuid()}")
    while time.monotonic() < deadline and mps.is_running(daemon.folder):
        servers = mps.servers(daemon.folder) or []  # the daemon answers nobody while its server starts CUDA
        status = mps.ask(daemon.folder, f"get_server_status {servers[0]}") if servers else None
        # Older daemons do not know that command, and say so.
        if status is not None and status != ["INITIALIZING"] and (identity := proc.identity(servers[0])):
            return identity
        if "exited with status" in daemon.read(CONTROL_LOG):
            said = (
                daemon.last_words(SERVER_LOG) or "nvidia-cuda-mps-server is missing, or exits without a word"
            )
            raise OSError(f"the MPS server does not start: {said}")
        time.sleep(0.05)
    said = daemon.last_words(SERVER_LOG, START_LOG)
    raise OSError("the MPS server does not start" + (f": {said}" if said else ""))


def _heed_signals() -> None:
    """A helper ignores these, and the daemon would inherit that."""
    for name in ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], signal.SIG_DFL)


def _serve(daemon: Daemon, seats: int) -> None:
    """Returns once nobody needs the daemon, and nobody can join it any more."""
    needed = asked = time.monotonic()
    known_size = -1
    while True:
        now, is_sound = time.monotonic(), daemon.server and not daemon.known_fault
        size = log_size(daemon.path(SERVER_LOG))
        if is_sound and (
            size != known_size or now - asked > _ASKING_SECONDS or not proc.is_running(daemon.server)
        ):
            known_size, asked = size, now
            daemon.find_fault()
            daemon.shorten_logs()
        if daemon.is_needed(seats):
            needed = now
        elif now - needed >= (_LINGER_SECONDS if is_sound else 0):
            if _withdraw(daemon, seats):
                return
            needed = now
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        time.sleep(_STEP_SECONDS)


def _withdraw(daemon: Daemon, seats: int) -> bool:
    """A process that has left its job may still be a client, which only the daemon knows."""
    if mps.clients(daemon.folder):
        return False
    with contextlib.suppress(OSError), locking(daemon.card_folder, 1):
        if daemon.is_needed(seats):
            return False
        if Daemon.current(daemon.card_folder) == daemon:
            os.unlink(os.path.join(daemon.card_folder, CURRENT))
        return True
    return not os.path.isdir(daemon.folder)


def _end(daemon: Daemon) -> None:
    """No client is left, so a daemon or a server that does not quit can be killed."""
    started = [each for each in map(proc.process, proc.pids()) if each and _is_of(daemon, each.pid)]
    if mps.is_running(daemon.folder):
        mps.ask(daemon.folder, "quit", STARTING_SECONDS)
        deadline = time.monotonic() + _EXITING_SECONDS
        while any(proc.is_running(each.identity) for each in started) and time.monotonic() < deadline:
            time.sleep(0.02)
    for each in started:
        tree.send_signal(each, signal.SIGKILL)
    pages.remove(daemon.folder)
    with contextlib.suppress(OSError), locking(daemon.card_folder, 1):
        pass  # which removes the card's folder, if this was its last daemon


def _is_of(daemon: Daemon, pid: int) -> bool:
    """Only the daemon and its servers are given the log folder."""
    return mps.is_server(pid) and proc.variable(pid, mps.LOG_FOLDER) == daemon.folder
