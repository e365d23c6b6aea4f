"""Simulated cards with a ledger of their own, and ways to put jobs on them."""

import contextlib
import json
import os
import signal
import sys
import time

import psutil

from gpu_share._ledger import Ledger

GPU_SHARE = [sys.executable, "-m", "gpu_share"]
NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
# Takes MiB in all, or with 0 leaves the driver alone; names its cards; and ends with its stdin.
TENANT = """
import os, sys
from rig import cuda
if int(sys.argv[1]):
    cuda.start()
    cuda.allocate(int(sys.argv[1]) - 300)
print(os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
sys.stdin.read()
"""


def tenant(uses):
    return [sys.executable, "-S", "-c", TENANT, str(uses)]


def eventually(condition, seconds=120):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Site:
    def __init__(self, gpu):
        self.gpu = gpu
        self.folder = gpu.folder / "ledger"
        self.variables = {"GPU_SHARE_STATE_DIR": self.folder}

    def command(self, *arguments, env=None, **options):
        return self.gpu.run([*GPU_SHARE, *arguments], env=self.variables | (env or {}), **options)

    def start(self, *arguments, env=None, prefix=(), **options):
        """Starts `gpu-share run`."""
        argv = [*prefix, *GPU_SHARE, "run", *arguments]
        return self.gpu.start(argv, env=self.variables | (env or {}), **options)

    def hold(self, memory, *arguments, uses=0, **options):
        """Starts a job and returns once it holds its memory. `cards` is what it sees."""
        job = self.start("--memory", memory, *arguments, "--", *tenant(uses), **options)
        job.cards = job.stdout.readline().strip()
        assert job.cards, job.stderr.read()
        return job

    def queue(self, memory, *arguments, **options):
        """Starts a job and returns once it waits."""
        job = self.start("--memory", memory, *arguments, "--", *tenant(0), **options)
        assert "waiting for" in (said := job.stderr.readline()), said
        return job

    def processes(self):
        """Whatever runs on this machine's cards, helpers included."""
        everything = psutil.process_iter(["environ", "cmdline", "name", "status"])
        ours = (
            each
            for each in everything
            if (each.info["environ"] or {}).get("SIMULATED_GPU") == str(self.gpu.folder)
        )
        return [each for each in ours if each.info["status"] != psutil.STATUS_ZOMBIE]

    def supervisors(self):
        return [each.pid for each in self.processes() if each.info["name"] == "gpu-share-job"]

    def kill_with_its_supervisor(self, job):
        """As when a container is removed: nobody is left to see the job end."""
        os.killpg(job.pid, signal.SIGSTOP)
        for pid in self.supervisors():
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not self.supervisors())
        kill_group(job)

    def status(self, prefix=()):
        return json.loads(self.gpu.run([*prefix, *GPU_SHARE, "status", "--json"], env=self.variables).stdout)

    def records(self):
        return [entry.record for entry in Ledger(self.folder, {}).entries()]
