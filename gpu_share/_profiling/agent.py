"""Runs inside each profiled Python process, and reports what only the process itself can know.

On the start-up path: it does nothing, and imports nothing, until the program imports a framework.
"""

import os

from gpu_share import _import_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

CHANNEL = "_GPU_SHARE_PROFILE"  # the file to which every process appends lines of JSON
INTERVAL = "_GPU_SHARE_PROFILE_INTERVAL"  # seconds
TENSORS = "_GPU_SHARE_PROFILE_TENSORS"

_started = False


def start() -> None:
    """Watch for frameworks. Safe to call twice."""
    global _started
    if _started or not os.environ.get(CHANNEL):
        return
    _started = True
    variables = {name: os.environ.get(name, "") for name in (CHANNEL, INTERVAL, TENSORS)}

    def imported(module: "ModuleType") -> None:
        from gpu_share._profiling.reporter import shared

        shared(variables[CHANNEL], float(variables[INTERVAL] or 0.02)).follow(
            module, tensors=bool(variables[TENSORS])
        )

    for framework in ("torch", "tensorflow", "jax"):
        _import_hook.after_import(framework, imported)
