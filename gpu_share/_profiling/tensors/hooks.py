"""Connects a tracker to PyTorch: its dispatcher on every new thread, and the reads that go round it."""

import functools
import importlib
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gpu_share._errors import GpuShareError
from gpu_share._profiling.tensors.trace import Trace
from gpu_share._profiling.tensors.tracker import MOST_OPERATIONS, Tracker

# Methods of Tensor that reach the memory with no operator, and whether they hand out lasting access to it.
# `_typed_storage` is how pickle and `torch.save` get there; `data_ptr` is how Triton does.
_DIRECT = {"numpy": True, "__dlpack__": True, "tolist": False, "data_ptr": False, "_typed_storage": False}
_MISSING = object()
_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Tracing:
    """Traces from its creation until `finish`, which the same thread should call."""

    def __init__(self, torch: Any, most_operations: int = MOST_OPERATIONS) -> None:
        if not hasattr(torch._C, "TensorBase"):
            raise GpuShareError(f"the tensor analysis needs PyTorch 2.2 or later, not {torch.__version__}")
        # A dispatch mode imports this at its first operation, which fails if that very import runs one.
        self._dynamo = importlib.import_module("torch._dynamo")
        self._graphs_before = self._compiled_graphs()
        self.tracker = Tracker(torch, most_operations)
        self._undo = ExitStack()
        mode = _mode_class(torch, self.tracker)
        for name, shares in _DIRECT.items():
            method = _noting(self.tracker, getattr(torch.Tensor, name), shares=shares)
            self._replace(torch.Tensor, name, self._dynamo.disable(method))
        self._replace(threading.Thread, "_bootstrap_inner", _on_new_threads(torch, mode))
        if check := getattr(torch.jit._trace, "_check_trace", None):
            self._replace(torch.jit._trace, "_check_trace", _untraced(check))
        if not hasattr(mode.__base__, "ignore_compile_internals"):
            self._compile_outside(mode)
        self._undo.enter_context(mode())

    def _compile_outside(self, mode: Any) -> None:
        """What `ignore_compile_internals` does, for releases that lack it: the compiler and the mode never meet."""
        mode.is_infra_mode = classmethod(lambda _: True)
        mode.__torch_dispatch__ = self._dynamo.disable(mode.__torch_dispatch__)
        frames = importlib.import_module("torch._dynamo.convert_frame")
        self._replace(frames, "_compile", _untraced(frames._compile))

    def finish(self, *, detach: bool = True) -> Trace:
        """End the trace. A process that is ending, maybe on another thread, need not `detach`."""
        trace = self.tracker.stop()
        if detach:
            self._undo.close()
        if self._compiled_graphs() > self._graphs_before:
            trace.notes.append("torch.compile was used: a tensor that only compiled code reads looks unused.")
        return trace

    def _compiled_graphs(self) -> int:
        return int(self._dynamo.utils.counters["stats"]["unique_graphs"])

    def _replace(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is _MISSING:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, before)


def _mode_class(torch: Any, tracker: Tracker) -> Any:
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Mode(base):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # or torch.compile would quietly run the program uncompiled

        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                # TorchScript's constant tensors reach a mode as numbers, which few operators take back.
                kind = _NUMBERS.get(type(args[0])) if args else None
                if kind is None or "Expected a value of type 'Tensor'" not in str(error):
                    raise
                constant = torch.tensor(args[0], dtype=getattr(torch, kind), device="cpu")
                return function(constant, *args[1:], **kwargs)
            tracker.operation(function, args, kwargs, result)
            return result

    return Mode


def _noting(tracker: Tracker, method: Callable[..., Any], *, shares: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def noting(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        tracker.direct_use(tensor, shares=shares)
        return method(tensor, *args, **kwargs)

    return noting


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what fails under any dispatch mode, such as `torch.jit.trace`'s check of its constants."""

    @functools.wraps(function)
    def untraced(*args: Any, **kwargs: Any) -> Any:
        with importlib.import_module("torch.utils._python_dispatch")._disable_current_modes():
            return function(*args, **kwargs)

    return untraced


def _on_new_threads(torch: Any, mode: Any) -> Callable[[threading.Thread], None]:
    """Dispatch modes are per thread, and a use that we missed would make a needed tensor look idle."""
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]

    def traced(thread: threading.Thread) -> None:
        # Not `with mode()`, which also saves and restores flags that all threads share.
        own = mode()  # named, since older releases free a mode that only the stack holds while they pop it
        torch._C._push_on_torch_dispatch_stack(own)
        try:
            bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    return traced
