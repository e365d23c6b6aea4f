"""A question is not work: it keeps no job from resting, and wakes none."""

import pytest

from rig import Checkpoints
from support.ledger.site import eventually
from support.sharing.console import Console
from support.sharing.floor import ends

PRELUDE = """
import ctypes, gpu_share, time
from rig import cuda

def looked_up(name, version, *arguments):
    function = ctypes.c_void_p()
    cuda.call("cuGetProcAddress_v2", name.encode(), ctypes.byref(function), version, ctypes.c_uint64(0), None)
    def call():
        answer = ctypes.c_int(-1)
        return ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(ctypes.byref(answer), *arguments), answer.value
    return call

def nvml():
    library, card, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    library.nvmlInit_v2()
    library.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card))
    return library.nvmlDeviceGetMemoryInfo(card, memory), list(memory)

def pool_size():
    pool, size = ctypes.c_void_p(cuda.ask(ctypes.c_void_p, "cuDeviceGetMemPool", 0)), ctypes.c_uint64()
    cuda.call("cuMemPoolGetAttribute", pool, 5, ctypes.byref(size))
    return size.value

def name():
    text = ctypes.create_string_buffer(200)
    cuda.call("cuDeviceGetName", text, 200, 0)
    return text.value

def ask_for_ever(context):
    cuda.call("cuCtxSetCurrent", ctypes.c_void_p(context))
    while True:
        cuda.memory_info(), cuda.device_count(), gpu_share.available(), gpu_share.report()
        cuda.call("cuStreamQuery", None)
"""
QUESTIONS = [
    "cuda.memory_info()",
    "cuda.device_count(), name(), cuda.ask(ctypes.c_int, 'cuDeviceGetAttribute', 16, 0)",
    "cuda.ask(c_void_p, 'cuCtxGetCurrent'), [each() for each in through_the_runtime]",
    "in_new_thread(lambda: (cuda.ask(c_void_p, 'cuCtxGetCurrent'), through_the_runtime[0]()))",
    "nvml()",
    "cuda.driver().cuStreamIsCapturing(None, byref(status := ctypes.c_int(-1))), status.value",
    "cuda.driver().cuStreamQuery(None)",
    "pool_size()",
    "gpu_share.available(), gpu_share.limit()",
    "[(entry.state, entry.used) for entry in gpu_share.report()]",
]
START = (
    "cuda.start(), cuda.allocate(500), cuda.allocate_async(20), (through_the_runtime := ["
    "looked_up('cuCtxGetDevice', 12000), looked_up('cuCtxGetDevice', 13000, None), "
    "looked_up('cuDeviceGetCount', 12000)])"
)


@pytest.fixture
def server(floor):
    site = floor()
    console = Console(site, "--memory", "3GiB", "--idle", "park", prelude=PRELUDE)
    console(START)
    return site, console


def test_a_parked_job_gives_the_answers_that_it_gave_on_the_card(server):
    site, console = server
    before = [console(question) for question in QUESTIONS]
    assert not [answer for answer in before if answer.endswith("Error")]
    site.worker("4GiB")

    assert [console(question) for question in QUESTIONS] == before
    assert (site.gpu.checkpointed(), site.gpu.events("blocked")) == ({console.pid}, [])


def test_a_job_that_is_asked_without_a_pause_rests_and_is_parked(server):
    site, console = server
    console("threading.Thread(target=ask_for_ever, args=[cuda.ask(c_void_p, 'cuCtxGetCurrent')]).start()")
    site.reaches(("resting", 832))

    other = site.worker("4GiB")

    assert site.gpu.checkpointed() == {console.pid}
    ends(other)
    assert console("cuda.allocate(100) and cuda.memory_info()") == str((3072 - 932, 3072))


def test_a_job_that_turns_parking_on_later_answers_while_it_is_parked(floor):
    site = floor()
    console = Console(site, "--memory", "3GiB", prelude=PRELUDE + "gpu_share.apply(idle='trim')")
    console(START)
    console("gpu_share.apply(idle='park')")
    site.worker("4GiB")

    assert console("cuda.device_count()") == "1"
    assert (site.gpu.checkpointed(), site.gpu.events("blocked")) == ({console.pid}, [])


def test_a_parked_job_is_told_of_a_new_cap(server):
    site, console = server
    site.worker("4GiB")
    site.command("set", site.status()["jobs"][0]["id"], "--memory", "2GiB")
    assert console("cuda.memory_info()") == str((2048 - 832, 2048))


def test_a_new_thread_that_takes_a_context_wakes_the_job_and_can_work(server):
    site, console = server
    ends(site.worker("4GiB"))
    assert console("in_new_thread(lambda: cuda.start() or cuda.allocate(100)) > 0") == "True"


def test_a_job_that_has_lost_its_memory_fails_its_health_check(server):
    site, console = server
    ends(site.worker("4GiB"))
    site.gpu.set_checkpoints(Checkpoints(ram=0, failing=["Restore"]))
    eventually(lambda: console("cuda.allocate(100)") == "CudaError")
    assert console("cuda.memory_info()") == "CudaError"


def test_a_swapped_job_answers_in_any_thread_without_coming_back(floor):
    site = floor()
    console = Console(site, "--memory", "3GiB", "--idle", "swap", prelude=PRELUDE)
    console(START)
    questions = [
        *QUESTIONS,
        "in_new_thread(lambda: cuda.start() or cuda.memory_info())",
        "looked_up('cuDeviceGetCount', 12000)(), cuda.call('cuGetErrorString', 2, byref(c_void_p()))",
    ]
    before = [console(question) for question in questions]

    site.worker("3500MiB")

    assert [console(question) for question in questions] == before
    site.reaches(("parked", 332), ("working", 3500))
