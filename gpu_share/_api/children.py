"""Pass the job on to children of multiprocessing that do not start from this process's environment."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpu_share import _env, _import_hook

_adopters: list[Callable[[], None]] = []


def on_arrival(adopt: Callable[[], None]) -> None:
    """Have a child call `adopt` once it has its parent's variables. Unpickling imports our package, and so this."""
    _adopters.append(adopt)


def reach_multiprocessing() -> None:
    """Also reach children that miss the hook, as do those of a fork server that is already running."""
    _import_hook.after_import("multiprocessing.process", _add_carrier)


def _add_carrier(process: ModuleType) -> None:
    # Every new Process copies this dictionary, and is pickled with it for a spawned or served child.
    process.current_process()._config["gpu_share"] = SettingsCarrier()


class SettingsCarrier:
    def __reduce__(self) -> tuple[Any, ...]:
        ours = {key: value for key, value in os.environ.items() if key.lstrip("_").startswith(_env.PREFIX)}
        return _arrive, (ours,)


def _arrive(variables: dict[str, str]) -> SettingsCarrier:
    os.environ.update(variables)
    for adopt in _adopters:
        adopt()
    return SettingsCarrier()
