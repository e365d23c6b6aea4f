"""Pass the settings on to child processes, however they are started."""

import os
from types import ModuleType
from typing import Any

from gpu_share import _import_hook, _process
from gpu_share._settings import Settings, for_children


def export_settings(settings: Settings) -> None:
    """Children started from now on get `settings`: the variables arm the start-up hook in each."""
    os.environ.update(for_children(settings))
    if settings.env_file:
        os.environ[_process.FOLDER] = _process.STARTING_FOLDER


def reach_multiprocessing() -> None:
    """Also reach children that miss the hook, as do those of a fork server that is already running."""
    _import_hook.after_import("multiprocessing.process", _add_carrier)


def _add_carrier(process: ModuleType) -> None:
    # Every new Process copies this dictionary, and is pickled with it for a spawned or served child.
    process.current_process()._config["gpu_share"] = SettingsCarrier()


class SettingsCarrier:
    def __reduce__(self) -> tuple[Any, ...]:
        ours = {
            key: value for key, value in os.environ.items() if key.lstrip("_").startswith(_process.PREFIX)
        }
        return _arrive, (ours,)


def _arrive(variables: dict[str, str]) -> SettingsCarrier:
    from gpu_share._api.activation import runtime  # which imports this module

    os.environ.update(variables)
    runtime.adopt()
    return SettingsCarrier()
