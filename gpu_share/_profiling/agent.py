"""Runs inside each profiled Python process, and reports what only the process itself can know.

On the start-up path: it does nothing, and imports nothing, until the program imports a framework.
"""

import os

from gpu_share import _env, _import_hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_started = False


def start() -> None:
    """Watch for frameworks. Safe to call twice."""
    global _started
    if _started or not os.environ.get(_env.PROFILE):
        return
    _started = True
    variables = {
        name: os.environ.get(name, "") for name in (_env.PROFILE, _env.PROFILE_INTERVAL, _env.PROFILE_TENSORS)
    }

    def imported(module: "ModuleType") -> None:
        from gpu_share._profiling.reporter import shared

        shared(variables[_env.PROFILE], float(variables[_env.PROFILE_INTERVAL] or 0.02)).follow(
            module, tensors=bool(variables[_env.PROFILE_TENSORS])
        )

    for framework in ("torch", "tensorflow", "jax"):
        _import_hook.after_import(framework, imported)
