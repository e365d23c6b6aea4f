"""The start-up hook: importing this module makes a `GPU_SHARE_` variable enough, with no change to the program.

gpu_share_startup.pth imports it. Reading the settings costs about 18 interpreter starts, so that waits for
a reason: a framework's import, or native code that might load the CUDA driver. Until then this module
imports only what Python already has.
"""

import os
import sys

from gpu_share import _env, _import_hook, _launchers, _process, _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import FrameType
    from typing import Any

# These bind a parent that may never import a framework, so they cannot wait.
_URGENT = ("GPU_SHARE_HOST_MEMORY_LIMIT", "GPU_SHARE_JOB_LIMIT")
# Reading the settings imports these, so it cannot begin inside the import of one of them.
_NEEDED = (
    *(
        "gpu_share",
        "gpu_share_adapters",
        "asyncio",
        "charset_normalizer",
        "dotenv",
        "psutil",
        "typing_extensions",
    ),
    *("pydantic", "pydantic_core", "pydantic_settings", "annotated_types", "typing_inspection"),
)
# It also imports ssl and threading, which these must patch first. They load no driver.
_PATCHERS = ("gevent", "eventlet", "greenlet")
_RUNTIME = ("gpu_share._api.activation", "gpu_share._job.job")
_LARGEST_FILE = 1 << 20

_prepared = False


def _arm() -> None:
    name = _process.own_name()
    if name in ("gpu-share", "gpu_share"):
        return  # our commands cap their children, never themselves
    os.environ[_env.PROGRAMS] = ",".join(_process.lineage(name, os.environ.get(_env.PROGRAMS, "")))
    if os.path.isfile(_env_file()):
        os.environ[_env.FOLDER] = _process.STARTING_FOLDER
    _import_hook.watch(_on_import)
    # Native code comes in as an extension module or through ctypes.
    loader = sys.modules["_frozen_importlib_external"].ExtensionFileLoader
    _precede(loader, "create_module", lambda _, spec: not _is_pythons_own(spec.name))
    _import_hook.after_import(
        "ctypes", lambda ctypes: _precede(ctypes, "_dlopen", lambda path, *_: bool(path))
    )
    # A child in another language has no hook, so it must inherit the guard.
    _launchers.watch(_before_start)


def _before_start(environ: "Mapping[Any, Any] | None") -> "Mapping[Any, Any] | None":
    if not _prepared and not _must_wait():
        _prepare()
    return environ


def _on_import(name: str) -> None:
    if name == "sitecustomize":  # Python looks for it once every .pth file has extended sys.path
        _on_start()
    elif not _is_pythons_own(name) and not name.startswith("gpu_share"):
        _import_hook.unwatch(_on_import)
        for framework in _registry.adapters():
            _import_hook.before_import(framework, _on_framework)


def _on_start() -> None:
    if _env.PROFILE in os.environ:
        from gpu_share._profiling import agent

        agent.start()
    if (
        any(key.upper().startswith(_URGENT) and value for key, value in os.environ.items())
        or _file_is_urgent()
    ):
        _prepare_at_start()


def _on_framework() -> None:
    global _prepared
    from gpu_share._api.activation import runtime

    runtime.apply({}, defers=True)
    _prepared = True


def _prepare_at_start() -> None:
    """Start the job and limit host RAM. A missing guard is left to `_prepare`, where it can be raised."""
    from gpu_share._errors import NotEnforcedError, NotEnforcedWarning

    try:
        from gpu_share._api.activation import runtime

        runtime.prepare({}, defers=True)
    except (NotEnforcedError, NotEnforcedWarning) as error:
        _say(str(error).removeprefix("gpu-share: "))
        os._exit(1)  # Python would print an exception from here and carry on
    except Exception as error:
        _give_up(error)


def _prepare() -> None:
    """Load the guard. Without STRICT a bad setting is only shown here, and raised by a framework's import."""
    global _prepared
    from gpu_share._errors import NotEnforcedError, NotEnforcedWarning

    try:
        from gpu_share._api.activation import runtime

        runtime.prepare_once()
    except Exception as error:  # also ours to report: a module of the program's may hide one that we import
        if isinstance(error, (NotEnforcedError, NotEnforcedWarning)) or _is_strict():
            raise
        _give_up(error)
    _prepared = True  # only now: until then other threads must wait, or they would load the bare driver


def _give_up(error: Exception) -> None:
    global _prepared
    from gpu_share._errors import GpuShareError

    reason = error if isinstance(error, GpuShareError) else f"gpu-share cannot start: {error!r}"
    _say(f"no limit is in force: {reason}")
    _prepared = not _is_strict()


def _is_strict() -> bool:
    """STRICT as the environment has it, for when the settings cannot be read."""
    return os.environ.get("GPU_SHARE_STRICT", "").strip("\"' ").lower().startswith(("t", "1", "y", "on"))


def _say(message: str) -> None:
    try:  # noqa: SIM105 (contextlib is not loaded yet)
        os.write(2, f"gpu-share: {message}\n".encode(errors="replace"))
    except OSError:  # stderr is closed
        pass


def _precede(owner: object, name: str, is_native: "Callable[..., bool]") -> None:
    """Have `_prepare` run before the first call of `owner.name` that loads native code."""
    original = getattr(owner, name)

    def preceded(*arguments: "Any", **options: "Any") -> "Any":
        if not _prepared and is_native(*arguments) and not _must_wait():
            _prepare()
        return original(*arguments, **options)

    setattr(owner, name, preceded)


def _must_wait() -> bool:
    """Whether this thread is already applying the settings, or is importing what that would import."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_importing = frame.f_code.co_name == "<module>"
        if module in _RUNTIME or (is_importing and module.partition(".")[0] in _NEEDED + _PATCHERS):
            return True
        frame = frame.f_back
    return False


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
