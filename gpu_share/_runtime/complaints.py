"""How a limit that does not hold is made known."""

import warnings

from gpu_share._errors import NotEnforcedError, NotEnforcedWarning
from gpu_share._log import log
from gpu_share._settings import Settings, describe


def not_enforced(settings: Settings, message: str) -> None:
    """Raise under STRICT, else warn."""
    if settings.strict:
        raise NotEnforcedError(f"{message}. Stopping because of {describe(settings, 'strict')}")
    if _warning_is_ignored(message):
        # Many programs switch all warnings off, and that must not hide this one from the operator.
        log.warning("%s", message)
    else:
        warnings.warn(f"gpu-share: {message}", NotEnforcedWarning, stacklevel=2)


def _warning_is_ignored(message: str) -> bool:
    for action, pattern, category, module, _ in warnings.filters:
        if (
            module is None
            and issubclass(NotEnforcedWarning, category)
            and (not pattern or pattern.match(message))
        ):
            return action == "ignore" and category is not NotEnforcedWarning
    return False
