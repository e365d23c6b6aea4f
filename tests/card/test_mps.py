"""`--mps` on a real card. Every client ends with its input: none is signalled, terminated, crashed or parked."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from gpu_share import _devices
from gpu_share._ledger import Ledger
from gpu_share._mps.joining import SERVER_MEMORY
from gpu_share._os import mps, proc
from gpu_share._sizes import MIB
from support.ledger.site import GPU_SHARE, eventually
from support.sharing.nested import TELLS

CAP = 2048
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
# Only the driver's own calls, so that this also runs on the simulated card. No kernel is ever in flight.
SERVES = """
import ctypes, json, os, sys
driver, context, blocks = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), []
assert not (driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not driver.cuCtxSetCurrent(context)
def is_client():
    found = ctypes.c_int()
    return driver.cuDeviceGetAttribute(ctypes.byref(found), 133, 0) or found.value
def keep(size):
    block, mark = ctypes.c_void_p(), ctypes.c_int(len(blocks) + 1)
    if error := driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size << 20)):
        return error
    blocks.append(block)
    return driver.cuMemcpyHtoD_v2(block, ctypes.byref(mark), ctypes.c_size_t(4))
def free():
    return driver.cuMemFree_v2(blocks.pop())
def is_whole():
    marks = [ctypes.c_int() for _ in blocks]
    for mark, block in zip(marks, blocks):
        assert not driver.cuMemcpyDtoH_v2(ctypes.byref(mark), block, ctypes.c_size_t(4))
    return [mark.value for mark in marks] == list(range(1, len(blocks) + 1))
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
is_whole()
"""


@pytest.fixture
def environ(tmp_path):
    """Leads to no daemon that the machine may have. Without STRICT=false, an escape would stop its client."""
    return os.environ | {
        "GPU_SHARE_STATE_DIR": str(tmp_path),
        "GPU_SHARE_STRICT": "false",
        "GPU_SHARE_RESERVE_TIMEOUT": "60",
        "GPU_SHARE_IDLE_AFTER": "0.2s",
        mps.PIPE_FOLDER: str(tmp_path / "no-daemon"),
    }


@pytest.fixture
def inside(environ):
    """The environment of a job that holds room for one worker at its cap, and for a second one's context."""
    argv = [*GPU_SHARE, "run", "--memory", "3GiB", "--", sys.executable, "-S", "-c", TELLS]
    with subprocess.Popen(argv, env=environ, **PIPES) as job:
        yield json.loads(job.stdout.readline())


@contextlib.contextmanager
def workers(environ, *options, count=2):
    """They start one after the other. At the end their daemon must end too."""
    argv = [*GPU_SHARE, "run", "--mps", "--memory", f"{CAP}MiB", *options, "--", sys.executable, "-c", SERVES]
    started, earlier = [], daemons()
    try:
        for _ in range(count):
            started.append(subprocess.Popen(argv, env=environ, **PIPES))
            assert ask(started[-1], "is_client()") == 1
        folder = daemon_of(started[0])
        yield started
    finally:
        for each in started:  # all at once, since one may wait for another's room
            with contextlib.suppress(BrokenPipeError):
                each.stdin.close()
        for each in started:
            with each:
                each.stdout.read()
        eventually(lambda: daemons() <= earlier, 40)
    assert [each.returncode for each in started] == [0] * count
    eventually(lambda: not os.path.exists(folder))


def daemons():
    """The daemons and servers on this machine."""
    return set(filter(mps.is_server, proc.pids()))


def ask(worker, expression):
    print(expression, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def daemon_of(worker):
    return ask(worker, "os.environ['_GPU_SHARE_MPS']")


def test_the_server_lists_both_jobs_as_its_clients(environ):
    with workers(environ) as both:
        listed = mps.clients(daemon_of(both[0]))
        assert set(listed) == {ask(each, "os.getpid()") for each in both}
        assert len(set(listed.values())) == 1


def test_the_server_holds_no_more_than_is_reserved_for_its_start(environ):
    with workers(environ) as both:
        (server,) = mps.servers(daemon_of(both[0]))
        assert 0 < _devices.used_by(_devices.visible()[0], server) <= SERVER_MEMORY


def test_the_cap_holds_for_a_client(environ):
    with workers(environ, count=1) as (worker,):
        assert ask(worker, "next(filter(None, (keep(32) for _ in range(100))))") == 2
        used = _devices.used_by(_devices.visible()[0], ask(worker, "os.getpid()"))
        assert (CAP - 160) * MIB < used <= CAP * MIB


def test_clients_borrow_in_turn(inside):
    with workers(inside, "--request", "900MiB") as both:
        for worker in both * 3:
            assert ask(worker, "[keep(1100), is_whole(), free()]") == [0, True, 0]


def test_clients_are_swapped_for_each_other_and_keep_their_data(inside, tmp_path):
    with workers(inside, "--idle", "swap") as both:
        assert [ask(worker, "keep(1100)") for worker in both] == [0, 0]
        for worker in both * 3:
            assert ask(worker, "is_whole()")
        records = [entry.record for entry in Ledger(tmp_path, {}).entries() if entry.record.held]
        assert min(sum(each.sizes.values()) for each in records) < 1100 * MIB
