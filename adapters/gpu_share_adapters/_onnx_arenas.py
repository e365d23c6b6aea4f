"""ONNX Runtime's arenas on one GPU. Its limit is per arena, so sessions share one where they can."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from gpu_share._sizes import MIB
from gpu_share_adapters._hints import ONNX_RUNTIME_RESERVE, OwnAllocator

CUDA = "CUDAExecutionProvider"
SHARING = "session.use_env_allocators"
_STRATEGIES = {"kNextPowerOfTwo": 0, "kSameAsRequested": 1}
_LEAST_ARENA = 2 * MIB
_FATAL = 4
# The serialised model y = Expand(x: float[1], s: int64[1]), which allocates as much as it is told to.
_EXPAND = bytes.fromhex(
    "08073a470a110a01780a01731201792206457870616e641201675a0f0a0178120a0a08080112040a0208015a0f0a0173"
    "120a0a08080712040a020801620d0a017912080a06080112020a0042040a00100d"
)


class Arenas:
    """Divides a share of `size` bytes between the shared arena and sessions that need one of their own."""

    def __init__(self, ort: Any, device: int, register: Callable[..., None]) -> None:
        self._ort, self._device, self._register = ort, device, register
        # No `held` or `live`: Python has no way to ask an arena.
        self.allocator = OwnAllocator(
            trim=self.trim, reserve=ONNX_RUNTIME_RESERVE, give_back=self.trim, library="libonnxruntime"
        )
        self.size: int | None = None
        self.shared = 0
        self.private: list[int] = []
        #: The compiled sessions that use the shared arena.
        self.sharers: list[weakref.ref[Any]] = []

    def room(self, *, guarded: bool) -> int:
        """The most that a new arena may have. The guard bounds the sum; without it the limits must add up."""
        left = (self.size or 0) - (0 if guarded else self.shared + sum(self.private))
        return left if left >= _LEAST_ARENA else 0

    def open_shared(self, size: int, strategy: str | None, *, at_once: bool) -> None:
        """Register the arena that sessions with `session.use_env_allocators` use. Its limit is final."""
        ort = self._ort
        place = ort.OrtMemoryInfo(
            "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, self._device, ort.OrtMemType.DEFAULT
        )
        # Growing by powers of two would take memory that the neighbours could use.
        growth = _STRATEGIES.get(strategy or "", _STRATEGIES["kSameAsRequested"])
        settings = ort.OrtArenaCfg({"max_mem": size, "arena_extend_strategy": growth})
        self._register(CUDA, place, {"device_id": str(self._device)}, settings)
        self.shared = size
        if at_once and size > _LEAST_ARENA:
            self._expand(size - _LEAST_ARENA, ort.RunOptions())

    def add_sharer(self, session: Any) -> None:
        self.sharers = [weakref.ref(session), *(each for each in self.sharers if each())]

    def trim(self, keep: int = 0) -> None:
        """Free the shared arena's unused regions, all of them. It does that only at the end of a run.

        A new session needs room for its own cuBLAS and cuDNN, just when there is none. So one of the program's
        is run instead, and told to stop before its first node.
        """
        if not self.shared:
            return
        options = self._ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._device}")
        session = next(filter(None, (each() for each in self.sharers)), None)
        if session is None:
            self._expand(0, options)
            return
        options.terminate, options.log_severity_level = True, _FATAL
        with contextlib.suppress(self._ort.capi._pybind_state.Fail):
            session.run([session.outputs_meta[0].name], {}, options)

    def _expand(self, size: int, run_options: Any) -> None:
        import numpy  # a dependency of ONNX Runtime, not of ours

        options = self._ort.SessionOptions()
        options.intra_op_num_threads = 1
        use_shared_arena(options)
        # The compiled class, which the adapter does not watch.
        session = self._ort.capi._pybind_state.InferenceSession(options, _EXPAND, False, False)
        session.initialize_session([CUDA], [{"device_id": str(self._device)}], set())
        binding = self._ort.capi._pybind_state.SessionIOBinding(session)
        inputs = {"x": numpy.zeros(1, numpy.float32), "s": numpy.array([size // 4], numpy.int64)}
        for name, value in inputs.items():
            binding.bind_input(name, value)
        binding.bind_output("y", self._ort.OrtDevice.make("cuda", self._device)._get_c_device())
        session.run_with_iobinding(binding, run_options)


def use_shared_arena(options: Any, *, wanted: bool = True) -> None:
    """Set the entry in SessionOptions only if it differs, since overwriting one prints a warning."""
    value = str(int(wanted))
    if config_entry(options, SHARING) != value:
        options.add_session_config_entry(SHARING, value)


def config_entry(options: Any, key: str) -> str:
    """An entry of SessionOptions, which may be None."""
    try:
        return str(options.get_session_config_entry(key)) if options else "0"
    except RuntimeError:
        return "0"
