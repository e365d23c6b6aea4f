"""JAX: a memory fraction, written into the options from which its GPU client is made.

JAX's own variables are left alone. Setting one would reach child processes as if the program had chosen it,
and JAX refuses to start when both of its fraction variables are set.
"""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from gpu_share import adapter
from gpu_share._errors import GpuShareError
from gpu_share._log import log
from gpu_share._sizes import MIB
from gpu_share.adapter import Allocator, Share
from gpu_share_adapters import _jax_errors, _releases
from gpu_share_adapters._hints import JAX_RESERVE, OwnAllocator
from gpu_share_adapters._patching import wrap

_PLATFORMS = ("cuda", "rocm")
_BOUNDED_ALLOCATORS = ("default", "bfc", "vmm")
_COUNTING_ALLOCATORS = ("default", "bfc", "cuda_async")
_UNIFIED = "TF_FORCE_UNIFIED_MEMORY"
_TOO_LATE = "it had started on the GPU before the cap was set; call gpu_share.apply() before the first array"
_UNKNOWN_ROUTE = (
    "its GPU client was made in a way that takes no limit, as in a jaxlib built with CUDA; "
    "install JAX's CUDA plugin instead"
)
# XLA rounds its limit up to this.
_GRANULE = 2 * MIB


class Adapter(adapter.Adapter):
    def attach(self, module: ModuleType) -> None:
        self._bridge: Any = importlib.import_module("jax._src.xla_bridge")
        self._allocators: list[Allocator] = []
        #: The size of the share on each GPU that has one, and whether the client has been seen to keep to them.
        self._sizes: dict[int, int | None] = {}
        self._is_checked = False
        wrap(self._bridge.xla_client, "make_c_api_client", self._on_client)
        wrap(self._bridge, "backends", self._on_backends)
        _jax_errors.watch(module, self.budget.explain)
        if self._bridge.backends_are_initialized():
            self._check(_TOO_LATE)
            self._say_if_on_cpu()
        _releases.say_if_unknown(module, self.budget)

    def _check(self, reason: str) -> None:
        """Read back the limit of each GPU that JAX has started on, by whatever route."""
        for device, gpu in self._gpus().items():
            is_ours = device in self._sizes
            size = (
                self._sizes[device] if is_ours else self._claim(device, counts=bool(gpu.memory_stats())).size
            )
            limit = self._statistic(device, "bytes_limit")
            # An allocator of ours that tells no limit was reported as it was chosen.
            if size and (limit > size or not (limit or is_ours)):
                self.budget.not_enforced(reason, device)
        self._is_checked = True

    def _on_backends(self, original: Callable[[], Any]) -> Any:
        try:
            backends = original()
        except RuntimeError as error:
            ours = error.__context__
            if not isinstance(ours, GpuShareError):
                raise
            # JAX keeps the CPU backend that started first, and would carry on with it after this error.
            self._bridge._clear_backends()
            raise ours from None
        if not self._is_checked:
            self._check(_UNKNOWN_ROUTE)
        self._say_if_on_cpu()
        return backends

    def _say_if_on_cpu(self) -> None:
        if set(self._bridge._backends) == {"cpu"}:
            self.budget.no_gpu("it has no GPU plugin, finds no usable GPU, or JAX_PLATFORMS excludes it")

    def _on_client(
        self, original: Callable[..., Any], plugin_name: str, options: Any = None, *more: Any, **named: Any
    ) -> Any:
        if plugin_name not in _PLATFORMS:
            return original(plugin_name, options, *more, **named)
        self._release()  # the client that jax.clear_backends() ended
        try:
            limited = self._limited(dict(options or {}))
            with self._memory_kind(limited.get("memory_fraction", 0)):
                return original(plugin_name, limited, *more, **named)
        except BaseException:
            self._release()
            raise

    def _limited(self, options: dict[str, Any]) -> dict[str, Any]:
        present = self.budget.devices()
        devices = [device for device in options.get("visible_devices") or present if device in present]
        kind = options.get("allocator", "default")
        claimed = [self._claim(device, counts=kind in _COUNTING_ALLOCATORS) for device in devices]
        shares = [share for share in claimed if share.size]
        options["preallocate"] = not self.budget.allow_growth or options.get("preallocate", False)
        if self.budget.capped and not (devices and all(share.total for share in shares)):
            self.budget.not_enforced("its limit is a ratio, and nothing tells the size of the card")
        elif shares:
            # One ratio serves all GPUs, so the tightest holds.
            ours = min(map(_fraction, shares))
            of_the_card = min((share.card or 0) / (share.total or 1) or 1 for share in shares)
            options["memory_fraction"] = min(ours, options.get("memory_fraction", 0) * of_the_card or ours)
            if kind not in _BOUNDED_ALLOCATORS:
                self.budget.not_enforced(
                    f"its allocator {kind} takes no limit; unset XLA_PYTHON_CLIENT_ALLOCATOR"
                )
        return options

    @contextlib.contextmanager
    def _memory_kind(self, fraction: float) -> Iterator[None]:
        """With XLA's own unified memory a ratio below 1 is ignored, so that is used only above the card's size."""
        if not self.budget.capped:
            yield
            return
        earlier = os.environ.get(_UNIFIED)
        if (earlier or "").lower() in ("1", "true") and not self.budget.unified_memory:
            log.warning("the program asks JAX for unified memory, which needs GPU_SHARE_UNIFIED_MEMORY=true")
        os.environ[_UNIFIED] = "1" if fraction > 1 and self.budget.unified_memory else "0"
        try:
            yield
        finally:
            del os.environ[_UNIFIED]
            if earlier is not None:
                os.environ[_UNIFIED] = earlier

    def _claim(self, device: int, *, counts: bool) -> Share:
        live = functools.partial(self._statistic, device, "bytes_in_use")
        most = functools.partial(self._statistic, device, "peak_bytes_in_use")

        def held() -> int:
            return self._statistic(device, "pool_bytes") or live()

        allocator = (
            OwnAllocator(held, live, reserve=JAX_RESERVE, most_live=most)
            if counts
            else OwnAllocator(reserve=JAX_RESERVE)
        )
        share = self.budget.claim(device, allocator)
        self._allocators.append(allocator)
        self._sizes[device] = share.size
        return share

    def _release(self) -> None:
        self._sizes, self._is_checked = {}, False
        while self._allocators:
            self.budget.release(self._allocators.pop())

    def _gpus(self) -> dict[int, Any]:
        """Looked up each time, and without JAX's lock: a kept device would keep a cleared client's memory."""
        clients = filter(None, map(self._bridge._backends.get, _PLATFORMS))
        return {gpu.local_hardware_id: gpu for client in clients for gpu in client.local_devices()}

    def _statistic(self, device: int, name: str) -> int:
        gpu = self._gpus().get(device)
        statistics = gpu.memory_stats() if gpu else None
        return int((statistics or {}).get(name, 0))


def _fraction(share: Share) -> float:
    """A ratio that still gives no more than the share after XLA has made it a 32-bit float and rounded up."""
    assert share.size
    assert share.total
    return (max(1, share.size // _GRANULE) - 0.5) * _GRANULE / share.total
