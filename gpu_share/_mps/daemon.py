"""A private daemon's folder, `.gpu-share-UID/mps/CARD/NAME`, which is also its pipe folder and its log folder.

`CARD/current` leads to the daemon that new jobs join. After a fault that is a new one, while the old one lasts
until its jobs have ended.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpu_share._os import detached, mps, proc
from gpu_share._os.descriptors import has_range_locks, try_lock, unlock_and_close
from gpu_share._os.files import Link, put
from gpu_share._page import folder as pages

#: A server takes 48 clients, and 60 on recent drivers. The guard locks a byte of `seats` for each.
SEATS = 48
CURRENT = "current"

# In the daemon's folder. core/mps.c knows the first two.
_SEATS, _FAULT = "seats", "fault"
_JOBS, _KEEPER, _SERVER, _FAILURE = "jobs", "keeper", "server", "failure"
SERVER_LOG, CONTROL_LOG, START_LOG = "server.log", "control.log", "start.log"
# In a job's folder.
_LINK = "mps"
# As in "Client process 7 encountered a fatal GPU error."
_FATAL = "fatal GPU error"
_LONGEST_LOG = 1 << 20


class Daemon(NamedTuple):
    """One daemon, by its folder."""

    folder: str

    @classmethod
    def make(cls, card_folder: str) -> "Daemon":
        """A folder for a daemon that has yet to be started."""
        daemon = cls(os.path.join(card_folder, os.urandom(4).hex()))
        os.mkdir(daemon.folder, 0o700)
        os.mkdir(daemon.path(_JOBS), 0o700)
        put(daemon.path(_SEATS), bytes(SEATS), 0o600)
        put(daemon.path(_KEEPER), b"", 0o600)
        return daemon

    @classmethod
    def current(cls, card_folder: str) -> "Daemon | None":
        return cls._behind(os.path.join(card_folder, CURRENT))

    @classmethod
    def of_job(cls, job_folder: str) -> "Daemon | None":
        return cls._behind(os.path.join(job_folder, _LINK))

    @classmethod
    def _behind(cls, link: str) -> "Daemon | None":
        try:
            return cls(os.readlink(link))
        except OSError:
            return None

    @property
    def card_folder(self) -> str:
        return os.path.dirname(self.folder)

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def add_job(self, job_folder: str) -> None:
        """Have the daemon stay for as long as that job lasts. Call this with the card's lock."""
        put(os.path.join(self.path(_JOBS), os.urandom(8).hex()), Link(job_folder), 0o600)
        put(os.path.join(job_folder, _LINK), Link(self.folder), 0o600)

    def open_seats(self) -> int:
        """For `is_needed`. An open file still shows the clients after a cleaner has removed the folder."""
        return os.open(self.path(_SEATS), os.O_RDONLY | os.O_CLOEXEC)

    def is_needed(self, seats: int) -> bool:
        """Whether a job or a client is left. Both hold locks, which the kernel drops if they are killed."""
        with contextlib.suppress(OSError), os.scandir(self.path(_JOBS)) as links:
            for link in links:
                if pages.is_held(os.readlink(link)):
                    return True
                os.unlink(link)
        return has_range_locks(seats, 0, SEATS)

    def become_keeper(self) -> int | None:
        """The keeper's lock, unless another process has it. Raises OSError once the daemon has been removed."""
        descriptor = os.open(self.path(_KEEPER), os.O_RDONLY | os.O_CLOEXEC)
        for _ in range(20):  # `keep` holds it for a moment
            if try_lock(descriptor):
                return descriptor
            time.sleep(0.01)
        os.close(descriptor)
        return None

    def keep(self) -> None:
        """Start a new keeper if the last was killed."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path(_KEEPER), os.O_RDONLY | os.O_CLOEXEC)
            is_unkept = try_lock(descriptor, shared=True)
            unlock_and_close(descriptor)
            if is_unkept:
                self.start_keeper()

    def start_keeper(self, *card: str) -> None:
        """Given a card's UUID, this returns once the keeper has started the daemon there. Raises OSError."""
        detached.start("gpu_share._mps.keeper", self.folder, *card, variables={})

    @property
    def server(self) -> str:
        """The server's identity, once it has started."""
        return self.read(_SERVER)

    def note_server(self, identity: str) -> None:
        put(self.path(_SERVER), identity.encode(), 0o600)

    @property
    def failure(self) -> str:
        """Why the daemon or its server did not start."""
        return self.read(_FAILURE)

    def note_failure(self, reason: str) -> None:
        put(self.path(_FAILURE), reason.encode(errors="replace"), 0o600)

    @property
    def known_fault(self) -> str:
        """What `find_fault` has found, in any process."""
        return self.read(_FAULT)

    def find_fault(self) -> str:
        """What has taken the server's clients down, if anything has. A daemon never loses this mark."""
        if not (server := self.server) or self.known_fault:
            return self.known_fault
        fault = client_fault(self.folder, proc.pid_of(server), self.read(SERVER_LOG))
        if not (fault or proc.is_running(server)):
            fault = "the MPS server has crashed or was killed, which fails all its clients"
        if fault:
            with contextlib.suppress(OSError):
                put(self.path(_FAULT), fault.encode(errors="replace"), 0o600)
        return fault

    def last_words(self, *logs: str) -> str:
        """The last line of the first of these logs that has one."""
        return next((_text_of(lines[-1]) for log in logs if (lines := self.read(log).splitlines())), "")

    def shorten_logs(self) -> None:
        """They are in RAM, and grow with every client. Call this just after `find_fault`."""
        for log in (SERVER_LOG, CONTROL_LOG):
            if log_size(self.path(log)) > _LONGEST_LOG:
                with contextlib.suppress(OSError):
                    os.truncate(self.path(log), 0)

    def read(self, name: str) -> str:
        return read_log(self.path(name))


def read_log(path: str, start: int = 0) -> str:
    """A file's text from that byte on, or the end of a long log."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(start, os.fstat(file.fileno()).st_size - 2 * _LONGEST_LOG))
        return file.read().decode(errors="replace").strip()
    return ""


def log_size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def client_fault(folder: str, server: int, log: str) -> str:
    """What to say if a client of this server has had a fatal fault.

    The server's status is FAULT only until the last of its clients has gone, so its log is read too.
    """
    fault = "one MPS client has had a fatal GPU fault, such as an illegal address, which fails them all"
    if said := list(dict.fromkeys(_text_of(line) for line in log.splitlines() if _FATAL in line)):
        return f'{fault} (the server\'s log says "{" ".join(said[:3])}")'
    return fault if mps.ask(folder, f"get_server_status {server}", 2) == ["FAULT"] else ""


@contextlib.contextmanager
def locking(card_folder: str, seconds: float) -> Iterator[None]:
    """Keeps a job from joining a daemon just as it ends, and two from starting one. Raises OSError."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        os.makedirs(card_folder, 0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # the last keeper removes the folder
            descriptor = os.open(card_folder, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC)
            if try_lock(descriptor) and os.fstat(descriptor).st_nlink:
                break
            unlock_and_close(descriptor)
        time.sleep(0.02)
    else:
        raise TimeoutError(f"another job has been starting or ending the daemon for {seconds:g} s")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(card_folder)  # if no daemon is left in it
        unlock_and_close(descriptor)


def _text_of(line: str) -> str:
    """Without the time and the process that begin a line of NVIDIA's logs."""
    return re.sub(r"^\[.*?\]\s*", "", line)[:120]
