"""Run code before this process starts another program. On the start-up path: imports only what Python has."""

import os

from gpu_share import _import_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    # Takes and returns the new program's environment, which is None for this process's own.
    Watcher = Callable[[Mapping[Any, Any] | None], Mapping[Any, Any] | None]

# Where each takes its environment. The other ways in `os` to start a program go through these.
_POSITIONS = {"system": None, "execv": None, "execve": 2, "posix_spawn": 2, "posix_spawnp": 2}
_POPEN_POSITION = 7

_watchers: "list[Watcher]" = []


def watch(watcher: "Watcher") -> None:
    """Call `watcher` before each start. One that another watcher adds still sees that same start."""
    if not _watchers:
        _import_hook.after_import(
            "subprocess", lambda module: _wrap(module.Popen, "_execute_child", _POPEN_POSITION)
        )
        _import_hook.after_import(
            "multiprocessing.util", lambda module: _wrap(module, "spawnv_passfds", None)
        )
        for name, position in _POSITIONS.items():
            if hasattr(os, name):
                _wrap(os, name, position)
    if watcher not in _watchers:
        _watchers.append(watcher)


def _wrap(owner: object, name: str, position: "int | None") -> None:
    original = getattr(owner, name)

    def watched(*arguments: "Any", **options: "Any") -> "Any":
        given = list(arguments)
        for watcher in _watchers:
            if position is not None and position < len(given):
                given[position] = watcher(given[position])
            elif "env" in options:
                options["env"] = watcher(options["env"])
            else:
                watcher(None)
        return original(*given, **options)

    if owner is os:  # Pool.map(os.system, commands) pickles it by name
        watched.__module__, watched.__qualname__ = "os", name
    setattr(owner, name, watched)
