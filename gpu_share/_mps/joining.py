"""Finding the daemon for a job, or having one started."""

import os
import shutil
import time
import zlib
from collections.abc import Mapping

from gpu_share import _devices
from gpu_share._devices import NVIDIA, Card, nvidia
from gpu_share._errors import GpuShareError
from gpu_share._ledger import Ledger, Request
from gpu_share._mps.daemon import CURRENT, Daemon, locking
from gpu_share._mps.keeper import STARTING_SECONDS
from gpu_share._os import mps, proc
from gpu_share._os.files import Link, put
from gpu_share._os.mps import SERVER_MEMORY
from gpu_share._page.folder import ROOT_MARK
from gpu_share._sizes import mib

# Older cards and drivers lack `terminate_client`, so no job could be stopped safely.
_FIRST_CAPABILITY, _FIRST_DRIVER = (7, 0), 515
# A socket's path has at most 107 bytes. This leaves room for the daemon's folder and the longest name in it.
_LONGEST_CARD_FOLDER = 70
_BEFORE_ALL_JOBS = 10**9 - 1
_LEDGER_SECONDS = 5.0

# By card, when and why a daemon did not start. A batch tries again only after a while, and not for each job.
_failures: dict[str, tuple[float, str]] = {}
_RETRY_SECONDS = 300.0


class NoMpsError(Exception):
    """The job cannot be a client. The text is the reason."""


class ForeignServerError(NoMpsError):
    """The job must also be kept from the daemon in its environment, where it would wait for another user."""


def check(card: Card) -> None:
    """Raises NoMpsError if no job on this card can be a client."""
    if card.vendor != NVIDIA:
        raise NoMpsError("MPS is for NVIDIA's GPUs")
    if card.parent:
        raise NoMpsError("its GPU is a MIG instance")
    if (card.capability or _FIRST_CAPABILITY) < _FIRST_CAPABILITY:
        raise NoMpsError(f"{card.name} is older than Volta, and cannot end one client safely")
    if nvidia.driver_release() < _FIRST_DRIVER:
        raise NoMpsError(f"a driver before {_FIRST_DRIVER} cannot end one client safely")
    if not shutil.which(mps.PROGRAM):
        raise NoMpsError(
            f"{mps.PROGRAM} is not on the PATH; it comes with NVIDIA's driver, and a container gets it with "
            "the driver capability `compute`"
        )


def existing(environ: Mapping[str, str]) -> str | None:
    """The pipe folder of a daemon that an administrator or a scheduler provides. Raises NoMpsError."""
    folder = mps.pipe_folder(environ)
    if ROOT_MARK in folder or not mps.is_running(folder):
        return None
    for server in filter(mps.is_server, mps.servers(folder) or ()):
        if _is_another_users(server):
            raise ForeignServerError(f"the MPS daemon in {folder} serves another user (process {server})")
    return folder


def join(card: Card, job_folder: str, ledger: Ledger) -> Daemon:
    """This user's daemon on the card, which now stays until the job has ended. Raises NoMpsError."""
    if card.exclusive:
        raise NoMpsError(
            f"{card.name} is in exclusive mode, where a private server would lock everyone else out"
        )
    card_folder = _card_folder(card, job_folder, ledger)
    try:
        with locking(card_folder, 2 * STARTING_SECONDS):
            for name in set(os.listdir(card_folder)) - {CURRENT}:
                Daemon(os.path.join(card_folder, name)).keep()
            daemon = Daemon.current(card_folder)
            # A daemon that is stuck would keep every new client waiting.
            if not daemon or mps.servers(daemon.folder) is None or daemon.find_fault():
                daemon = _start(card, card_folder, ledger)
            daemon.add_job(job_folder)
            return daemon
    except OSError as error:
        raise NoMpsError(f"its daemon cannot be started: {error}") from None


def _card_folder(card: Card, job_folder: str, ledger: Ledger) -> str:
    """Containers do not share a daemon: it would end with the first of them, and names its clients by PID."""
    root = job_folder[: job_folder.index("/", job_folder.index(ROOT_MARK) + 1)]
    key = zlib.crc32(os.fsencode(f"{ledger.folder.path} {proc.namespace()}"))
    folder = os.path.join(root, "mps", f"{card.uuid[4:12]}{key:08x}")
    if len(os.fsencode(folder)) > _LONGEST_CARD_FOLDER:
        raise NoMpsError(
            f"the path {root} is too long for the daemon's socket; let the job write to /dev/shm"
        )
    return folder


def _start(card: Card, card_folder: str, ledger: Ledger) -> Daemon:
    """The server's room is reserved while it starts. From then on the ledger sees its memory, as any program's."""
    if (failed := _failures.get(card.uuid)) and time.monotonic() - failed[0] < _RETRY_SECONDS:
        raise NoMpsError(failed[1])
    request = Request({card: SERVER_MEMORY}, program="mps-server", priority=_BEFORE_ALL_JOBS)
    try:
        with Ledger(ledger.folder.path, {}).enqueue(request, pid=None) as ticket:
            reservation = ticket.poll(_LEDGER_SECONDS)
    except GpuShareError as error:
        raise NoMpsError(f"its server's memory cannot be reserved: {error}") from None
    if not reservation:
        raise no_room()
    try:
        daemon = Daemon.make(card_folder)
        daemon.start_keeper(card.uuid)
    finally:
        reservation.release()
    if not daemon.server:
        theirs = [
            pid
            for pid in _devices.process_memory(card) or ()
            if mps.is_server(pid) and _is_another_users(pid)
        ]
        cause = f"; another user's server is on this GPU (process {theirs[0]})" if theirs else ""
        reason = (daemon.failure or "its daemon does not start") + cause
        _failures[card.uuid] = time.monotonic(), reason
        raise NoMpsError(reason)
    put(os.path.join(card_folder, CURRENT), Link(daemon.folder), 0o600)
    return daemon


def no_room() -> NoMpsError:
    return NoMpsError(f"the GPU has no room for the MPS server's {mib(SERVER_MEMORY)} beside its jobs")


def _is_another_users(pid: int) -> bool:
    try:
        return os.stat(f"/proc/{pid}").st_uid != os.geteuid()
    except OSError:
        return False
