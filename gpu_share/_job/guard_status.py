"""Says so when a setting needs the guard and it is not in force."""

from gpu_share import _caps, _devices, _settings
from gpu_share._errors import NotEnforcedError
from gpu_share._inprocess.warn_or_raise import refuse, warn_or_raise
from gpu_share._log import log
from gpu_share._settings import Settings, describe
from gpu_share_adapters.guard import GuardStatus

_WHO_IS_CAPPED = "the Python frameworks that have an adapter"


def _is_missed(status: GuardStatus) -> bool:
    """Whether there is a GPU that the guard would have protected."""
    return not status.active and (not status.no_driver or bool(_devices.visible()))


def require_guard(settings: Settings, status: GuardStatus, *, any_program: bool = False) -> None:
    """Raise or warn if a setting needs the guard. For `any_program`, which may have no adapter, every cap does."""
    if settings.guard == "on" and not status.active:
        raise NotEnforcedError(
            f"{describe(settings, 'guard')}, but the guard is not in force: {status.reason}. "
            "Remove the cause, or set GPU_SHARE_GUARD=auto to run with the adapters alone"
        )
    if settings.lean_context and _is_missed(status):
        log.warning(
            "%s has no effect without the guard: %s", describe(settings, "lean_context"), status.reason
        )
    if settings.priority and settings.guard != "off" and not (status.active or status.no_driver):
        log.warning(
            "%s does not order kernels without the guard: %s", describe(settings, "priority"), status.reason
        )
    if any_program and status.is_broken and _caps_any_program(settings):
        refuse(
            settings,
            f"the cap holds only for {_WHO_IS_CAPPED}: {status.reason}. "
            "If the program is one of those, set GPU_SHARE_GUARD=off",
        )
    elif settings.job_limit and _is_missed(status):
        warn_or_raise(
            settings,
            f"{describe(settings, 'job_limit')} is not enforced over the whole job, only for {_WHO_IS_CAPPED}, "
            f"each process by itself; other programs are not capped. It needs the guard: {status.reason}",
        )
    elif any_program and _caps_any_program(settings) and _is_missed(status):
        warn_or_raise(settings, f"the cap holds only for {_WHO_IS_CAPPED}: {status.reason}")


def _caps_any_program(settings: Settings) -> bool:
    return any(any(_settings.candidates(settings, field)) for field in _caps.FIELDS)
