"""Ray tasks and actors that ask for GPU memory in bytes.

ray start --num-gpus 0 --resources "$(python -m gpu_share.ray)" ...     # on each GPU node

@gpu_share.ray.remote(gpu_memory="4GiB")
def segment(page): ...
"""

import inspect
import json
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from gpu_share import _env
from gpu_share._errors import SettingsError
from gpu_share._ray import nodes as ray_nodes
from gpu_share._ray.worker import Admitted
from gpu_share._sizes import MIB, parse_size

__all__ = ["remote", "resources"]

_TAKEN = {
    "num_gpus": "gpu_memory takes its place",
    "max_calls": "each call gets a new worker, since a process cannot change its GPU",
}


def resources() -> dict[str, int]:
    """This machine's usable GPUs as Ray resources, for `ray.init(num_gpus=0, resources=...)`."""
    return ray_nodes.declaration()


def remote(*, gpu_memory: int | str, **options: Any) -> "Callable[[Callable[..., Any]], _Remote]":
    """Like `ray.remote`, for a function or class that needs `gpu_memory`: bytes, or a size such as "4GiB".

    Each task or actor gets one GPU with that much room, and is capped to it with its child processes.
    Other options are Ray's. Raises SettingsError for a size or an option that cannot be used.
    """
    _size(gpu_memory, options)
    return lambda target: _Remote(_Definition(target), gpu_memory, options)


class _Remote:
    """A task or an actor class, with its options."""

    def __init__(self, definition: "_Definition", gpu_memory: int | str, options: dict[str, Any]) -> None:
        self._definition, self._gpu_memory, self._options = definition, gpu_memory, options
        self._size = _size(gpu_memory, options)

    def options(self, *, gpu_memory: int | str | None = None, **options: Any) -> "_Remote":
        """The same with another size, or other options of Ray's."""
        size = self._gpu_memory if gpu_memory is None else gpu_memory
        return _Remote(self._definition, size, {**self._options, **options})

    def remote(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Submit the task or start the actor. Raises OversubscriptionError if no GPU is large enough."""
        ours = ray_nodes.options(self._size, f"gpu_memory={self._gpu_memory!r}", ray_nodes.nodes())
        options = dict(self._options)
        for name, value in ours.items():
            options[name] = {**value, **(options.get(name) or {})}
        environment = dict(options.get("runtime_env") or {})
        request = {_env.RAY: f"{self._size}:{os.urandom(8).hex()}"}
        environment["env_vars"] = {**(environment.get("env_vars") or {}), **request}
        options["runtime_env"] = environment
        return self._definition.for_ray().options(**options).remote(*arguments, **keywords)

    def __call__(self, *_: Any, **__: Any) -> None:
        raise TypeError("a Ray task or actor cannot be called directly; use .remote()")


class _Definition:
    """The user's function or class. Ray is given it once, however many sets of options there are."""

    def __init__(self, target: Callable[..., Any]) -> None:
        if not (inspect.isfunction(target) or inspect.isclass(target)):
            raise TypeError(
                f"gpu_share.ray.remote takes the place of ray.remote, on a function or class: {target!r}"
            )
        if inspect.iscoroutinefunction(target) or inspect.isasyncgenfunction(target):
            raise TypeError(f"a Ray task cannot be async; make {target.__name__} a method of an actor")
        self._target = target
        self._defined: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_target": self._target, "_defined": None}

    def for_ray(self) -> Any:
        if self._defined is None:
            ray, target = ray_nodes.import_ray(), self._target
            is_actor = inspect.isclass(target)
            capped: Any = types.new_class("", (Admitted, target)) if is_actor else _capped_function(target)
            for name in ("__module__", "__name__", "__qualname__", "__doc__"):
                setattr(capped, name, getattr(target, name))
            self._defined = ray.remote(capped) if is_actor else ray.remote(max_calls=1)(capped)
        return self._defined


def _capped_function(function: Callable[..., Any]) -> Callable[..., Any]:
    # One tuple, so that `Admitted` is unpickled first. functools.wraps would put the function ahead of it.
    steps = (Admitted, function)

    def call(*arguments: Any, **keywords: Any) -> Any:
        steps[0]()
        return steps[1](*arguments, **keywords)

    def generate(*arguments: Any, **keywords: Any) -> Iterator[Any]:
        yield from call(*arguments, **keywords)

    return generate if inspect.isgeneratorfunction(function) else call


def _size(gpu_memory: int | str, options: dict[str, Any]) -> int:
    for name in _TAKEN.keys() & options.keys():
        raise SettingsError(f"{name} cannot be given with gpu_memory: {_TAKEN[name]}; remove it")
    # As in `apply()`, a small int is more likely meant in GiB or MiB, and is refused as a bare number.
    in_bytes = isinstance(gpu_memory, int | float) and gpu_memory >= MIB
    try:
        return parse_size(f"{min(gpu_memory, sys.float_info.max):.0f}B" if in_bytes else str(gpu_memory))
    except ValueError as error:
        raise SettingsError(f"gpu_memory={gpu_memory!r}: {error}") from None


if __name__ == "__main__":
    if not (declared := resources()):
        sys.stderr.write("gpu-share: no GPU to declare; see `gpu-share devices` for the reason\n")
    sys.stdout.write(json.dumps(declared) + "\n")
