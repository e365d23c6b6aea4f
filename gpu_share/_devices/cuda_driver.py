"""Questions for a CUDA driver that the program has started. It knows the true order of the cards; NVML guesses it."""

import ctypes
import os
import sys
import uuid

from gpu_share._devices.card import NVIDIA, Card

_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_MULTIPROCESSORS, _THREADS_PER_MULTIPROCESSOR, _CONCURRENT_MANAGED_ACCESS, _POOLS = 16, 39, 89, 115
_RELEASE_THRESHOLD, _RESERVED_NOW, _USED_NOW = 4, 5, 7

_library: ctypes.CDLL | None = None


def _open(*, load: bool = False) -> ctypes.CDLL | None:
    global _library
    if _library is None:
        try:
            _library = ctypes.CDLL(_NAME, mode=0 if load else getattr(os, "RTLD_NOLOAD", 0))
        except OSError:
            return None
    return _library


def _call(name: str, *arguments: object) -> bool:
    function = getattr(_open(), name, None)
    return function is not None and function(*arguments) == 0


def _integer(name: str, *arguments: object) -> int | None:
    value = ctypes.c_int()
    return value.value if _call(name, ctypes.byref(value), *arguments) else None


def installed() -> bool:
    """Whether the machine has the driver. This loads it, so the guard must have had its turn."""
    return _open(load=True) is not None


def start() -> None:
    """Start the driver, for a framework that is about to do so itself."""
    if installed():
        _call("cuInit", 0)


def count() -> int | None:
    """The number of visible GPUs, or None while the driver has not been started."""
    return _integer("cuDeviceGetCount")


def card(device: int) -> Card | None:
    """A visible GPU as the driver shows it, which under the guard is with the cap for its size."""
    total, identity, name = (
        ctypes.c_size_t(),
        ctypes.create_string_buffer(16),
        ctypes.create_string_buffer(256),
    )
    if not (count() and _call("cuDeviceTotalMem_v2", ctypes.byref(total), device)):
        return None
    _call("cuDeviceGetUuid_v2", identity, device)
    _call("cuDeviceGetName", name, len(name), device)
    threads = _attribute(_MULTIPROCESSORS, device) * _attribute(_THREADS_PER_MULTIPROCESSOR, device)
    return Card(
        NVIDIA,
        f"GPU-{uuid.UUID(bytes=identity.raw)}",
        name.value.decode(errors="replace"),
        total.value,
        resident_threads=threads or None,
    )


def can_oversubscribe(device: int) -> bool:
    """Whether managed memory on this GPU may exceed its size."""
    return bool(_attribute(_CONCURRENT_MANAGED_ACCESS, device))


def has_context(device: int) -> bool:
    """Whether this process has its primary context on the GPU."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    return _call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active)) and bool(
        active
    )


def start_context(device: int) -> None:
    """Make the primary context, for a framework that is about to. It stays, as the framework's would."""
    if not has_context(device):
        start()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), device)


def _attribute(attribute: int, device: int) -> int:
    return _integer("cuDeviceGetAttribute", attribute, device) or 0


class Pool:
    """The stream-ordered pool that a GPU's asynchronous allocations come from."""

    def __init__(self, handle: ctypes.c_void_p) -> None:
        self._handle = handle

    @classmethod
    def of(cls, device: int) -> "Pool | None":
        """The GPU's current pool, or None if the GPU has no pools."""
        handle = ctypes.c_void_p()
        found = _attribute(_POOLS, device) and _call("cuDeviceGetMemPool", ctypes.byref(handle), device)
        return cls(handle) if found else None

    @property
    def threshold(self) -> int:
        """Bytes that the pool keeps through a synchronisation."""
        return self._get(_RELEASE_THRESHOLD)

    @threshold.setter
    def threshold(self, size: int) -> None:
        _call("cuMemPoolSetAttribute", self._handle, _RELEASE_THRESHOLD, ctypes.byref(ctypes.c_uint64(size)))

    def cached(self) -> int:
        """Bytes that the pool holds and the program does not use."""
        return max(0, self._get(_RESERVED_NOW) - self._get(_USED_NOW))

    def trim(self, keep: int) -> None:
        """Give cached memory back to the card, down to `keep` bytes."""
        _call("cuMemPoolTrimTo", self._handle, ctypes.c_size_t(self._get(_USED_NOW) + keep))

    def _get(self, attribute: int) -> int:
        value = ctypes.c_uint64()
        _call("cuMemPoolGetAttribute", self._handle, attribute, ctypes.byref(value))
        return value.value


def synchronize(device: int) -> None:
    """Wait for the GPU's work, so that frees still in a stream reach the pool. Creates no context."""
    context = ctypes.c_void_p()
    if has_context(device) and _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device):
        if _call("cuCtxPushCurrent_v2", context):
            _call("cuCtxSynchronize")
            _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", device)
