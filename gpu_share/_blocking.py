"""Keeps CUDA from starting where the cap that was asked for is not in force.

The hook also comes here when the rest of gpu-share cannot be imported, so every other import is late and may fail.
"""

import os

from gpu_share import _env, _import_hook, _launchers, _registry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_CUDA = "CUDA_VISIBLE_DEVICES"
_NO_GPUS = {_CUDA: "-1", "HIP_VISIBLE_DEVICES": "-1"}

_error: "Exception | None" = None
#: The variables that `block` has set, and the values that they had before.
_changed: "dict[str, str]" = {}
_before: "dict[str, str | None]" = {}
#: The folder of the page that `block` has made, while it has a supervisor.
_watched: "list[str]" = []


def block(error: Exception) -> None:
    """Make CUDA's start fail, here and in the programs that this one starts, and a framework's import raise `error`.

    The guard refuses `cuInit` with the error's message. Where it cannot be loaded, the GPUs are hidden instead.
    """
    global _error
    if _error is not None and str(error) == str(_error):
        return
    _restore_variables()
    _error = error
    if not _enter_refusing_page(str(error)):
        _set(_NO_GPUS)
    _launchers.watch(_block_child)
    for framework in _registry.adapters():
        _import_hook.before_import(framework, _raise_if_blocked)


def note_told() -> None:
    """The error has been printed, so the guard is not to repeat it when it refuses this process."""
    if _env.JOB in _changed:
        from gpu_share_adapters.guard import _library

        _library.note_mistake_told()


def lift() -> None:
    """Undo `block`, because the settings have been corrected."""
    global _error
    was_refused_by_guard = _env.JOB in _changed and _CUDA not in _changed
    _error = None
    _restore_variables()
    if was_refused_by_guard:  # a loaded guard cannot be unloaded, so it must follow some page
        from gpu_share import _page
        from gpu_share_adapters.guard import _library, _pages

        pages = _page.around(os.environ) or [_pages.create(_page.Limits(), None, os.environ)]
        _library.attach(pages[0].folder, os.environ.get(_env.PROGRAMS, "").split(","))


def _enter_refusing_page(reason: str) -> bool:
    """Whether the guard refuses in this process. Even if it is too late here, it may do so in the children."""
    try:
        from gpu_share import _page
        from gpu_share._page.limits import MISTAKE
        from gpu_share_adapters.guard import _files, _library, _pages

        around = _page.around(os.environ)
        limits = _page.Limits((_page.Rule("memory_limit", 0, "", MISTAKE, reason),))
        page = _pages.create(_pages.inside(around, limits), _files.files(os.environ), os.environ)
        _set(_page.variables([page, *around], os.environ))
        if page.limits.is_job:
            _watch_children(page.folder)
        _library.attach(page.folder, [])
    except Exception:
        return False
    return True


def _watch_children(folder: str) -> None:
    """A child that gets round the guard must be stopped, as it would be under a valid cap."""
    import contextlib

    from gpu_share._membership import Membership
    from gpu_share._os import proc
    from gpu_share._supervisor import link
    from gpu_share._supervisor.description import JobDescription

    signs = Membership(proc.identity(os.getpid()) or "", folder)
    with contextlib.suppress(OSError):
        JobDescription(signs, expects_guard=True).write(folder)
        link.start_own(folder, is_urgent=False)
        _watched.append(folder)


def _set(variables: "Mapping[str, str]") -> None:
    _before.update({name: os.environ.get(name) for name in variables})
    _changed.update(variables)
    os.environ.update(variables)


def _restore_variables() -> None:
    while _watched:  # the supervisor would hold the mistake against children with corrected settings
        from gpu_share._supervisor import link

        link.dismiss(_watched.pop())
    for name, value in _before.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    _before.clear()
    _changed.clear()


def _raise_if_blocked() -> None:
    """A framework would take a failed `cuInit` for a machine without GPUs, and run on the CPU."""
    if _error is not None:
        raise _error


def _block_child(environ: "Mapping[Any, Any] | None") -> "Mapping[Any, Any] | None":
    found = _launchers.as_text(environ)
    if _error is None or found.get(_env.JOB) == "":
        return environ
    if _env.JOB not in _changed:
        return {**found, **_changed}
    from gpu_share import _page

    return {**found, **_page.variables(_page.around(_changed), found)}


def hide_gpus_from_children() -> None:
    """For a process without the guard, whose children are capped only if gpu-share runs inside them. See `reveal`."""
    _launchers.watch(_hide_from_child)


def _hide_from_child(environ: "Mapping[Any, Any] | None") -> "Mapping[Any, Any] | None":
    found = _launchers.as_text(environ)
    if found.get(_env.JOB) == "":
        return environ
    ours = {name: value for name, value in os.environ.items() if _env.is_ours(name)}
    return {**ours, **found, _CUDA: "-1", _env.HIDDEN: f"={found[_CUDA]}" if _CUDA in found else "unset"}


def reveal() -> None:
    """Take back the GPUs that a parent without the guard has hidden."""
    hidden = os.environ.pop(_env.HIDDEN, "")
    if hidden and os.environ.get(_CUDA) == "-1" and _error is None:
        del os.environ[_CUDA]
        if hidden.startswith("="):
            os.environ[_CUDA] = hidden[1:]
