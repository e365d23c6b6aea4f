"""The start-up hook: importing this module makes a `GPU_SHARE_` variable enough, with no change to the program.

gpu_share_startup.pth imports it. Reading the settings costs about 18 interpreter starts, so that waits for
a reason: a framework's import, or native code that might load the CUDA driver. Until then this module
imports only what Python already has.
"""

import os
import sys

from gpu_share import _blocking, _env, _import_hook, _launchers, _process, _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import FrameType
    from typing import Any

#: Tells a job's sitecustomize that this copy needs nothing from the job's. Release 0.1.0 lacks it.
FOLLOWS_JOBS = True

# These bind a parent that may never import a framework, so they cannot wait. The first also catches a typo.
_RAM_LIMIT, _JOB_LIMIT = "GPU_SHARE_HOST_MEM", "GPU_SHARE_JOB_LIMIT"
# Reading the settings imports these, so it cannot begin inside the import of one of them.
_NEEDED = (
    *("gpu_share", "gpu_share_adapters", "asyncio", "charset_normalizer", "dotenv", "psutil"),
    "typing_extensions",
    *("pydantic", "pydantic_core", "pydantic_settings", "annotated_types", "typing_inspection"),
)
# It also imports ssl and threading, which these must patch first. They load no driver.
_PATCHERS = ("gevent", "eventlet", "greenlet")
_RUNTIME = ("gpu_share._api.activation", "gpu_share._job.job", "gpu_share._blocking")
_LARGEST_FILE = 1 << 20

_prepared = False


def _arm() -> None:
    _blocking.reveal()
    if _process.own_name() in ("gpu-share", "gpu_share"):
        return  # our commands cap their children, never themselves
    _process.note_lineage()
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
        while _at_start:  # a job's sitecustomize looks for it again
            _at_start.pop()()
    elif not _is_pythons_own(name) and not name.startswith("gpu_share"):
        _import_hook.unwatch(_on_import)
        for framework in _registry.adapters():
            _import_hook.before_import(framework, _on_framework)


def _on_start() -> None:
    if _env.PIPELINE in os.environ:
        from gpu_share._os import broken_pipe

        broken_pipe.end_quietly()
    if _env.PROFILE in os.environ:
        from gpu_share._profiling import agent

        agent.start()
    if not _page_says_all() and (_written(_RAM_LIMIT) or _written(_JOB_LIMIT)):
        _prepare_at_start()


def _page_says_all() -> bool:
    """Whether this process is in a job and has the job's settings, so that it need not read them again."""
    checksum, _, has_file = os.environ.get(_env.SETTINGS_CHECKSUM, "").partition("+")
    folder = os.environ.get(_env.JOB, "").partition(":")[0]
    return bool(
        os.path.isdir(folder)  # srun copies the variable to other machines
        and _RUNTIME[0] not in sys.modules
        and _process.has_preloaded_library()
        and checksum == _process.settings_checksum(os.environ)
        and (has_file or not os.path.isfile(_env_file()))
    )


def _on_framework() -> None:
    global _prepared
    if _page_says_all():
        _prepared = True
        from gpu_share._inprocess import this_process

        if this_process.follow_job(os.environ, _registry.adapters):
            return
    try:
        from gpu_share._api.activation import runtime
    except Exception as error:
        raise _block(error) from error
    runtime.apply({}, defers=True)
    _prepared = True


def _prepare_at_start() -> None:
    """Start the job and limit host RAM. Whatever keeps a RAM limit from holding ends the program here."""
    from gpu_share._errors import NotEnforcedError, NotEnforcedWarning

    try:
        from gpu_share._api.activation import runtime

        runtime.prepare({}, defers=True)
    except Exception as error:
        if isinstance(error, (NotEnforcedError, NotEnforcedWarning)) or _written(_RAM_LIMIT):
            _say(str(_ours(error)).removeprefix("gpu-share: "))
            os._exit(1)  # Python would print an exception from here and carry on
        _block(error)


def _prepare() -> None:
    """Load the guard. After a bad setting the program runs on without CUDA, or under STRICT=true gets the error."""
    global _prepared
    from gpu_share._errors import NotEnforcedError, NotEnforcedWarning

    try:
        if not _page_says_all():
            from gpu_share._api.activation import runtime

            runtime.prepare_once()
    except (NotEnforcedError, NotEnforcedWarning):
        raise
    except Exception as error:  # also ours to report: a module of the program's may hide one that we import
        _block(error)
        if _is_strict():
            raise
    _prepared = True  # only now: until then other threads must wait, or they would load the bare driver


def _block(error: Exception) -> Exception:
    global _prepared
    error = _ours(error)
    _blocking.block(error)
    _say(f"this program and its children get no GPU: {error}")
    _blocking.note_told()
    _prepared = not _is_strict()
    return error


def _ours(error: Exception) -> Exception:
    from gpu_share._errors import GpuShareError

    is_ours = isinstance(error, (GpuShareError, Warning))
    return error if is_ours else GpuShareError(f"gpu-share cannot start: {error!r}")


def _is_strict() -> bool:
    return _written("GPU_SHARE_STRICT").lower().startswith(("t", "1", "y", "on"))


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
            return getattr(owner, name)(*arguments, **options)  # loading the guard may have replaced it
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


def _written(prefix: str) -> str:
    """Roughly this program's value of the setting that begins so, for when the settings are not or cannot be read."""
    programs = ["", *os.environ.get(_env.PROGRAMS, "").split(",")]
    for key, value in (*os.environ.items(), *_file_entries()):
        name, _, program = key.strip().removeprefix("export").strip().upper().partition("__")
        text = value.partition("#")[0].strip("\"' \t")
        if text and name.startswith(prefix) and _process.override_key(program) in programs:
            return text
    return ""


def _file_entries() -> "list[tuple[str, str]]":
    if not os.path.isfile(_env_file()):  # a pipe could be read only once
        return []
    try:
        with open(_env_file(), "rb") as file:
            # Our names are ASCII, so this serves for UTF-16 too, and drops a byte order mark.
            text = file.read(_LARGEST_FILE).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return []
    return [line.partition("=")[::2] for line in text.splitlines()]


_at_start = [_on_start]
_arm()
