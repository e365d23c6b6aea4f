"""The start-up hook: importing this module makes a `GPU_SHARE_` variable enough, with no change to the program.

gpu_share_startup.pth imports it. Reading the settings costs about 18 interpreter starts, so that waits for
a reason: a framework's import, or native code that might load the CUDA driver. Until then this module
imports only what Python already has.
"""

import os
import sys

from gpu_share import _import_hook, _process, _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# These bind a parent that may never import a framework, so they cannot wait.
_URGENT = ("GPU_SHARE_HOST_MEMORY_LIMIT", "GPU_SHARE_JOB_LIMIT")
# Reading the settings imports these, so it cannot begin while one of them is half imported.
_NEEDED = ("pydantic", "psutil", "dotenv", "gpu_share", "asyncio", "typing_extensions")
_LARGEST_FILE = 1 << 20

_prepared = False


def _arm() -> None:
    name = _process.own_name()
    if name in ("gpu-share", "gpu_share"):
        return  # our commands cap their children, never themselves
    os.environ[_process.PROGRAMS] = ",".join(_process.lineage(name, os.environ.get(_process.PROGRAMS, "")))
    if os.path.isfile(_env_file()):
        os.environ[_process.FOLDER] = _process.STARTING_FOLDER
    _import_hook.watch(_on_import)
    # Native code comes in as an extension module or through ctypes.
    loader = sys.modules["_frozen_importlib_external"].ExtensionFileLoader
    _precede(loader, "create_module", lambda _, spec: not _is_pythons_own(spec.name))
    _import_hook.after_import(
        "ctypes", lambda ctypes: _precede(ctypes, "_dlopen", lambda path, *_: bool(path))
    )


def _on_import(name: str) -> None:
    if name == "sitecustomize":  # Python looks for it once every .pth file has extended sys.path
        _on_start()
    elif not _is_pythons_own(name) and not name.startswith("gpu_share"):
        _import_hook.unwatch(_on_import)
        for framework in _registry.adapters():
            _import_hook.before_import(framework, _on_framework)


def _on_start() -> None:
    if "_GPU_SHARE_PROFILE" in os.environ:
        from gpu_share._profiling import agent

        agent.start()
    if (
        any(key.upper().startswith(_URGENT) and value for key, value in os.environ.items())
        or _file_is_urgent()
    ):
        _prepare()


def _on_framework() -> None:
    global _prepared
    _prepared = True
    from gpu_share._runtime.activation import runtime

    runtime.apply({})


def _prepare() -> None:
    """Load the guard and limit host RAM. An error is shown here, and raised when a framework is imported."""
    global _prepared
    _prepared = True
    from gpu_share._errors import GpuShareError, NotEnforcedError
    from gpu_share._runtime.activation import runtime

    try:
        runtime.prepare_once()
    except NotEnforcedError as error:  # STRICT; Python would print an exception from here and carry on
        os.write(2, f"gpu-share: {error}\n".encode(errors="replace"))
        os._exit(1)
    except GpuShareError as error:
        os.write(2, f"gpu-share: no limit is in force: {error}\n".encode(errors="replace"))


def _precede(owner: object, name: str, is_native: "Callable[..., bool]") -> None:
    """Have `_prepare` run before the first call of `owner.name` that loads native code."""
    original = getattr(owner, name)

    def preceded(*arguments: "Any", **options: "Any") -> "Any":
        if not _prepared and is_native(*arguments) and not _is_half_imported():
            _prepare()
        return original(*arguments, **options)

    setattr(owner, name, preceded)


def _is_half_imported() -> bool:
    modules = (module for name, module in list(sys.modules.items()) if name.startswith(_NEEDED))
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)


def _is_pythons_own(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module in (
        "usercustomize",
        "apport_python_hook",
    )


def _env_file() -> str:
    return os.path.join(
        _process.STARTING_FOLDER, os.environ.get("GPU_SHARE_ENV_FILE", "").strip("\"' \r") or ".env"
    )


def _file_is_urgent() -> bool:
    if not os.path.isfile(_env_file()):  # a pipe could be read only once
        return False
    try:
        with open(_env_file(), "rb") as file:
            data = file.read(_LARGEST_FILE).replace(b"\0", b"").upper()
    except OSError:
        return False
    return any(name.encode() in data for name in _URGENT)


_arm()
