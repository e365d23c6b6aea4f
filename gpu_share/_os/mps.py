"""Talking to a daemon of NVIDIA's Multi-Process Service (MPS), ours or not, and ending its clients safely.

A daemon is known by its pipe folder. Its server runs the kernels of all its clients in one context, so a client that
is killed with work in flight can hang or corrupt the others. `terminate_client` takes that work away first.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterable, Mapping

from gpu_share import _env
from gpu_share._os import proc

PROGRAM = "nvidia-cuda-mps-control"
PIPE_FOLDER, LOG_FOLDER = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
SOCKET = "control"
#: What must be free for a server to start. On an H100 it holds 66 MiB.
SERVER_MEMORY = 128 << 20

_USUAL_FOLDER = "/tmp/nvidia-mps"
# The kernel cuts the names of the daemon and of its server to this.
_PROCESS_NAME = b"nvidia-cuda-mps"
_ANSWER_SECONDS, _STUCK_SECONDS = 10.0, 1.0
# The daemon serves one caller at a time. One that it turns away may print nothing and still exit with 0, which
# looks like an empty list. So this follows every command: it changes nothing, and always prints one line.
_RECEIPT = "get_default_active_thread_percentage"
_ENDING_SIGNALS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGABRT")

# The identities of the processes whose daemon has been asked already.
_dealt_with: set[str] = set()
# The daemons that have let the whole time pass. Stopping a batch must not take that long again for each job.
_stuck: set[str] = set()


def pipe_folder(environ: Mapping[str, str] = os.environ) -> str:
    """Where the driver looks for a daemon."""
    return environ.get(PIPE_FOLDER, _USUAL_FOLDER)


def is_running(folder: str) -> bool:
    """Whether a daemon listens there. One that has ended leaves its socket's file behind."""
    path = os.path.join(folder, SOCKET)
    if not os.path.exists(path):
        return False
    import socket

    # The daemon's socket is of another type, so the kernel answers and the daemon notices nothing.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(path)
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


def environment(folder: str) -> dict[str, str]:
    """For NVIDIA's programs, which belong to no job: they get neither the guard nor a job's own MPS variables."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (_env.is_ours(name) or name.startswith("CUDA_") or name in ("LD_PRELOAD", "PYTHONPATH"))
    }
    search = [
        each for each in kept.pop("LD_LIBRARY_PATH", "").split(":") if each and "/.gpu-share-" not in each
    ]
    # The daemon looks for its server on the PATH, and Debian keeps that in /usr/sbin.
    kept["PATH"] = f"{kept.get('PATH', os.defpath)}:/usr/sbin"
    return (
        kept | ({"LD_LIBRARY_PATH": ":".join(search)} if search else {}) | {PIPE_FOLDER: folder, _env.JOB: ""}
    )


def ask(folder: str, command: str, seconds: float = _ANSWER_SECONDS) -> list[str] | None:
    """The words of the daemon's answer, or None if it gives none in time."""
    import subprocess

    began = time.monotonic()
    deadline = began + (_STUCK_SECONDS if folder in _stuck else seconds)
    while is_running(folder) and (left := deadline - time.monotonic()) > 0:
        try:
            done = subprocess.run(
                [PROGRAM],
                input=f"{command}\n{_RECEIPT}\n".encode(),
                capture_output=True,
                env=environment(folder),
                timeout=left,
                start_new_session=True,  # a second Ctrl-C must not cut it short
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired):
            break
        if not done.returncode and (lines := done.stdout.decode(errors="replace").splitlines()):
            _stuck.discard(folder)
            return " ".join(lines[:-1]).split()
        time.sleep(0.05)
    if time.monotonic() - began >= _ANSWER_SECONDS:
        _stuck.add(folder)
    return None


def servers(folder: str) -> list[int] | None:
    """The PIDs of the daemon's servers, as the daemon sees them."""
    return _numbers(ask(folder, "get_server_list"))


def clients(folder: str) -> dict[int, int] | None:
    """Each client's server, by PID as the daemon sees them."""
    if (listed := servers(folder)) is None:
        return None
    lists = {server: _numbers(ask(folder, f"get_client_list {server}")) for server in listed}
    if None in lists.values():
        return None
    return {client: server for server, found in lists.items() for client in found or ()}


def is_server(pid: int) -> bool:
    """False also where the daemon is in another PID namespace, so that its IDs mean other processes here."""
    found = proc.process(pid)
    return bool(found and found.name == _PROCESS_NAME)


def prepare_for(number: int, processes: Iterable[proc.Process]) -> None:
    """Call this before sending a signal. It ends the MPS clients among the processes that would die of it.

    A program that handles the signal keeps its GPU, since it may need that to save its work.
    """
    if number == signal.SIGKILL or any(number == signal.Signals[name] for name in _ENDING_SIGNALS):
        for process in processes:
            folder = None if process.identity in _dealt_with else daemon_of(process.pid)
            if folder and not _survives(process.pid, number):
                _end(process, folder)


def _end(process: proc.Process, folder: str) -> None:
    _dealt_with.add(process.identity)
    listed = clients(folder)
    if listed is None:
        problem = f"{PROGRAM} is missing or does not answer"
    elif not all(map(is_server, listed.values())):
        problem = "its daemon runs outside this container"
    elif process.pid not in listed or not proc.is_running(process.identity):
        return
    else:
        answer = ask(folder, f"terminate_client {listed[process.pid]} {process.pid}")
        if answer == ["0"] or not proc.is_running(process.identity):
            return
        problem = (
            f"terminate_client answers {' '.join(answer)!r}" if answer else "terminate_client gives no answer"
        )
    from gpu_share._log import log

    log.warning(
        "process %d is stopped without a safe end of its MPS client (%s); if other clients of %s now hang or fail, "
        "restart them",
        process.pid,
        problem,
        folder,
    )


def daemon_of(pid: int) -> str | None:
    """The pipe folder of the daemon whose client a process may be.

    The guard of a client keeps the socket's file open. Without the guard, the process's first variables tell.
    """
    marked = (os.path.dirname(path) for path in proc.open_files(pid) if path.endswith(f"/{SOCKET}"))
    if folder := next(filter(is_running, marked), None):
        return folder
    folder = proc.variable(pid, PIPE_FOLDER, _USUAL_FOLDER)
    return folder if os.path.isabs(folder) and is_running(folder) and proc.has_gpu_driver(pid) else None


def _survives(pid: int, number: int) -> bool:
    status = proc.read(f"/proc/{pid}/status")
    for field in (b"\nSigIgn:", b"\nSigCgt:"):
        with contextlib.suppress(IndexError):
            if int(status.partition(field)[2].split()[0], 16) >> (number - 1) & 1:
                return True
    return False


def _numbers(words: list[str] | None) -> list[int] | None:
    """A server that has gone lists nobody. Any other sentence is no answer."""
    if words is not None and all(word.isdecimal() for word in words):
        return [int(word) for word in words]
    return [] if "not found" in " ".join(words or ()) else None
