"""A tiny client of the CUDA driver, for child processes that need no framework. Sizes are MiB.

It opens libcuda.so.1 at the first call, so it works on the simulated driver, behind the guard and on a card.
"""

import ctypes
import functools
import os
from ctypes import byref, c_int, c_size_t, c_void_p

MIB = 1 << 20
OUT_OF_MEMORY = 2


class CudaError(RuntimeError):
    def __init__(self, name: str, code: int) -> None:
        super().__init__(f"{name} failed with CUDA error {code}")
        self.code = code


class OutOfMemoryError(CudaError):
    def __str__(self) -> str:
        return f"CUDA out of memory: {super().__str__()}"


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    """Calls a driver function by its exported name, and raises unless it succeeds."""
    if code := getattr(driver(), name)(*arguments):
        raise (OutOfMemoryError if code == OUT_OF_MEMORY else CudaError)(name, code)


def ask(kind: type, name: str, *arguments: object) -> int:
    """Calls a function that answers through its first argument."""
    answer = kind()
    call(name, byref(answer), *arguments)
    return answer.value


def device_count() -> int:
    call("cuInit", 0)
    return ask(c_int, "cuDeviceGetCount")


def start(device: int = 0) -> None:
    """Makes the device's primary context current in this thread."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", c_void_p(ask(c_void_p, "cuDevicePrimaryCtxRetain", device)))


def allocate(size: float) -> int:
    return ask(c_void_p, "cuMemAlloc_v2", c_size_t(int(size * MIB)))


def free(address: int) -> None:
    call("cuMemFree_v2", c_void_p(address))


def allocate_async(size: float) -> int:
    return ask(c_void_p, "cuMemAllocAsync", c_size_t(int(size * MIB)), None)


def free_async(address: int) -> None:
    call("cuMemFreeAsync", c_void_p(address), None)


def synchronize() -> None:
    call("cuCtxSynchronize")


def load_module() -> None:
    """Adds one module's cost to the context. Only the simulated driver accepts this."""
    ask(c_void_p, "cuModuleLoadData", b"")


def kernel(code: int = 0, stack: int = 0, calls: str = "", ms: int = 0) -> c_void_p:
    """A simulated library's kernel: `code` MiB at its first use, `stack` bytes a thread, `ms` for each launch."""
    library = ask(c_void_p, "cuLibraryLoadData", f"code={code} stack={stack} ms={ms} {calls}".encode())
    return c_void_p(ask(c_void_p, "cuLibraryGetKernel", c_void_p(library), b"kernel"))


def launch(handle: c_void_p) -> None:
    call("cuLaunchKernel", handle, *[1] * 6, 0, None, None, None)


def checkpoint(step: str, timeout_ms: int = 0) -> int:
    """The result of Lock, Checkpoint, Restore or Unlock on this process."""
    return getattr(driver(), f"cuCheckpointProcess{step}")(os.getpid(), (ctypes.c_uint * 16)(timeout_ms))


def memory_info() -> tuple[int, int]:
    """Free and total MiB of the current device."""
    available, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(available), byref(total))
    return available.value // MIB, total.value // MIB


def fill(step: int = 32) -> int:
    """Allocates blocks until one is refused, keeps them, and returns their MiB."""
    held = 0
    try:
        while True:
            allocate(step)
            held += step
    except OutOfMemoryError:
        return held
