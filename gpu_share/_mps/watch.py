"""What a job's supervisor does about the job's daemon."""

import os
from collections.abc import Callable, Collection, Mapping

from gpu_share import _devices
from gpu_share._devices import nvidia
from gpu_share._ledger import NoRoomError
from gpu_share._mps.daemon import SERVER_LOG, Daemon, client_fault, log_size, read_log
from gpu_share._os import mps, proc
from gpu_share._sizes import mib

# From this driver on, the guard learns from a device attribute whether its process is a client.
_TELLS_THE_GUARD = 545
_USUAL_LOG_FOLDER = "/var/log/nvidia-mps"


def refuse_servers_room(job_folder: str, sizes: Mapping[str, int]) -> None:
    """Raises NoRoomError if a job would grow into its own server's memory. That wait would never end."""
    for card in _devices.everything() if Daemon.of_job(job_folder) else ():
        if card.total and sizes.get(card.uuid, 0) > (most := card.total - mps.SERVER_MEMORY):
            raise NoRoomError(
                f"{mib(sizes[card.uuid])} leaves no room for the job's MPS server; ask for at most {mib(most)}, "
                "or start the job without --mps"
            )


class _ProvidedServer:
    """The server of a daemon that is not ours, from now on. It is asked only when the job has failed."""

    def __init__(self, folder: str, pid: int) -> None:
        self._folder, self._pid = folder, pid
        self._log = os.path.join(proc.variable(pid, mps.LOG_FOLDER, _USUAL_LOG_FOLDER), SERVER_LOG)
        self._start = log_size(self._log)

    def find_fault(self) -> str:
        return client_fault(self._folder, self._pid, read_log(self._log, self._start))


class MpsWatch:
    """`say` writes a line to the job's stderr."""

    def __init__(self, job_folder: str, say: Callable[[str], None]) -> None:
        self._job_folder, self._say = job_folder, say
        self._fault = ""
        self._checked: set[int] = set()
        self._provided: _ProvidedServer | None = None

    def look(self, pids: Collection[int]) -> None:
        """`pids` are the job's processes on the cards."""
        new, self._checked = set(pids) - self._checked, set(pids)
        if daemon := Daemon.of_job(self._job_folder):
            daemon.keep()
            self._note(daemon.known_fault)
            if new and not self._fault and nvidia.driver_release() < _TELLS_THE_GUARD:
                self._prove(daemon, new)
        elif not self._provided and (folder := next(filter(None, map(mps.daemon_of, new)), None)):
            servers = mps.servers(folder)
            self._provided = _ProvidedServer(folder, servers[0]) if servers else None

    def fault(self) -> str:
        """For a job that has failed: what has hit its server. The keeper may not have noticed yet."""
        source = Daemon.of_job(self._job_folder) or self._provided
        self._note(source.find_fault() if source else "")
        return self._fault

    def _note(self, fault: str) -> None:
        if fault and not self._fault:
            self._fault = fault
            outlook = "" if self._provided else "; new jobs get a fresh server"
            self._say(f"{fault}. If this job was using the GPU, start it again{outlook}")

    def _prove(self, daemon: Daemon, pids: set[int]) -> None:
        listed = mps.clients(daemon.folder)
        for pid in sorted(pids.difference(listed)) if listed is not None else ():
            if proc.has_gpu_driver(pid):
                self._say(f"process {pid} runs with time slices, not MPS: the MPS server does not list it")
