"""Put the guard in front of this process or of a child, and say so when that cannot be done."""

import os
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass

from gpu_share import _caps, _devices
from gpu_share._errors import NotEnforcedError
from gpu_share._runtime.warn_or_raise import warn_or_raise
from gpu_share._settings import Settings, describe, for_children
from gpu_share._sizes import Amount, Limit
from gpu_share_adapters import guard


@dataclass(frozen=True)
class GuardStatus:
    """Whether the guard is in force, and if not, why."""

    active: bool
    reason: str = ""
    no_driver: bool = False


def guard_this_process(
    settings: Settings, temporary_limit: int | None = None, *, idle: bool = False
) -> GuardStatus:
    """Load the guard, or give new limits to the one that is loaded. Touches neither CUDA nor NVML.

    With `idle` that is done even if there is nothing to enforce.
    """
    return _attempt(settings, temporary_limit, os.environ, guard.load, idle=idle)


def child_environment(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for a capped job in any language. Warns, or raises, when the cap cannot be enforced."""
    child = {**environ, **for_children(settings)}
    status = _attempt(settings, None, child, lambda config: child.update(guard.environment(config, child)))
    require_guard(settings, status)
    if _caps.limits(settings) and not settings.job_limit and _is_missed(status):
        warn_or_raise(
            settings,
            f"the cap holds only for Python frameworks in an environment that has gpu-share: {status.reason}",
        )
    return child


def require_guard(settings: Settings, status: GuardStatus) -> None:
    """Raise or warn if a setting needs the guard and it is not in force."""
    if settings.guard == "on" and not status.active:
        raise NotEnforcedError(
            f"{describe(settings, 'guard')}, but the guard is not in force: {status.reason}. "
            "Remove the cause, or set GPU_SHARE_GUARD=auto to run with the adapters alone"
        )
    if settings.job_limit and _is_missed(status):
        warn_or_raise(
            settings,
            f"{describe(settings, 'job_limit')} is not enforced over the whole job, only for each Python process "
            f"by itself, because it needs the guard: {status.reason}",
        )


def _is_missed(status: GuardStatus) -> bool:
    """Whether there is a GPU that the guard would have protected."""
    return not status.active and (not status.no_driver or bool(_devices.visible()))


def _attempt(
    settings: Settings,
    temporary_limit: int | None,
    environ: MutableMapping[str, str],
    install: Callable[[guard.Config], None],
    *,
    idle: bool = False,
) -> GuardStatus:
    if settings.guard == "off":
        return GuardStatus(False, f"it is switched off by {describe(settings, 'guard')}")
    limits = [limit for field, limit in _caps.limits(settings).items() if field != "job_limit"]
    if temporary_limit:
        limits.append(Limit.everywhere(Amount(bytes=temporary_limit)))
    if not (
        idle
        or limits
        or settings.job_limit
        or settings.unified_memory
        or settings.pool_retain
        or settings.guard == "on"
    ):
        return GuardStatus(False, "no cap is set")
    try:
        if settings.job_limit:
            guard.start_job(settings.job_limit, environ)
        install(guard.Config(tuple(limits), settings.overhead, settings.unified_memory, settings.pool_retain))
    except guard.Unavailable as error:
        return GuardStatus(False, str(error).rstrip("."), error.no_driver)
    return GuardStatus(True)
