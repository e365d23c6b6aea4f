"""Starting a limited job around this process, and recognising the one that it is already in."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_share._host_memory import cgroup
from gpu_share._host_memory.ram_watcher import ending, marks, proc
from gpu_share._host_memory.ram_watcher.job_cgroup import JobCgroup, enter

VARIABLE = "_GPU_SHARE_HOST_JOB"
_VERSION = "1"
_START_SECONDS = 120  # a cold interpreter on a network file system is slow


@dataclass(frozen=True)
class Job:
    """A limit in force. `root` and `watcher` are identities, as `proc.identity` gives them."""

    size: int
    mark: int
    root: str
    watcher: str

    @property
    def in_cgroup(self) -> bool:
        """Whether the kernel holds this process to the limit."""
        return cgroup.holds(_cgroup_name(self.root, self.size), self.size)


def inherited(environ: Mapping[str, str]) -> Job | None:
    """The job around this process. The variable alone proves nothing: sbatch copies it to other machines."""
    try:
        version, size, mark, root, watcher = environ.get(VARIABLE, "").split(",")
        job = Job(int(size), int(mark), root, watcher)
        if version != _VERSION or not proc.is_running(watcher):
            return None
    except ValueError:
        return None
    return job if marks.carries(os.getpid(), job.mark) or root in proc.ancestry(os.getpid()) else None


def start(size: int) -> Job:
    """Make this process the root of a new job. Raises OSError where that is impossible."""
    root = proc.identity(os.getpid())
    if root is None or os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc is not mounted for this PID namespace")
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("this program has no Python interpreter to run the watcher with")
    if os.getpid() == 1:
        _let_the_watcher_end_init()
    mark = marks.mark_this_process()
    group = cgroup.prepare(size, _cgroup_name(root, size))
    try:
        watcher = _start_watcher(size, mark, root, group)
    except OSError:
        if group:
            group.remove()
        raise
    if group:
        with contextlib.suppress(OSError):  # the watcher alone holds the limit then, and `in_cgroup` says so
            enter(group.folder, os.getpid())
    os.environ[VARIABLE] = ",".join((_VERSION, str(size), str(mark), root, watcher))
    return Job(size, mark, root, watcher)


def _cgroup_name(root: str, size: int) -> str:
    return f"{root}-{size}"


def _let_the_watcher_end_init() -> None:
    """A container's first process ignores SIGKILL from inside the container; see `ending`."""
    with contextlib.suppress(ValueError):  # not the main thread
        signal.signal(ending.INIT_SIGNAL, lambda *_: os._exit(128 + signal.SIGKILL))


def _start_watcher(size: int, mark: int, root: str, group: JobCgroup | None) -> str:
    """Start the watcher, which forks away so that it is no child of ours. Returns its identity."""
    # -S skips site-packages, and with it our own start-up hook.
    command = [sys.executable, "-S", "-B", "-m", "ram_watcher", str(size), str(mark), root]
    if group:
        command += [group.folder, str(int(group.restores_parent))]
    with subprocess.Popen(
        command,
        cwd=os.path.dirname(os.path.abspath(__file__)),
        env=_watcher_environment(os.environ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C and a hang-up are for the program, which may survive them
    ) as starter:
        assert starter.stdout
        poller = select.poll()
        poller.register(starter.stdout, select.POLLIN)
        answer = starter.stdout.readline() if poller.poll(_START_SECONDS * 1000) else b""
        if not answer.startswith(b"watching "):
            starter.kill()
            raise OSError(f"the watcher did not start under {sys.executable}")
    return answer.split()[1].decode()


def _watcher_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Only what an interpreter may need to find its own files."""
    return {name: environ[name] for name in ("PYTHONHOME", "LD_LIBRARY_PATH") if name in environ}
