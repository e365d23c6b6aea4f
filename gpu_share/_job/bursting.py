"""Whether a job with MEMORY_REQUEST reserves less than its cap, and how much."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from gpu_share import _caps, _devices, _ledger, _settings
from gpu_share._devices import Card
from gpu_share._errors import SettingsError
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Request
from gpu_share._log import log
from gpu_share._settings import Settings, describe
from gpu_share._sizes import LEARNED, mib
from gpu_share_adapters.guard import Unavailable, _files, _library

_FIELD = "memory_request"


def with_request(need: Request, spec: JobSpec) -> Request:
    """The need of a job that reserves only its request, on the cards where it can. Raises SettingsError."""
    settings, whole = spec.settings, need.sizes
    if not settings.memory_request:
        return need
    numbering = _devices.selected(spec.environ)
    amounts = {card: settings.memory_request.amount(numbering.index(card), card.uuid) for card in whole}
    asked = {card: max(1, amount.of(card.total or 0)) for card, amount in amounts.items() if amount}
    if _is_the_users_own(spec):
        _refuse_above_cap(settings, asked, whole)
    less = {card: size for card, size in asked.items() if size < whole[card]}
    obstacles = {card: why for card in less if (why := _obstacle(spec, card))}
    if not asked:
        _warn_once(
            f"{describe(settings, _FIELD)} names none of this job's GPUs, so the whole cap is reserved"
        )
    if obstacles and LEARNED not in _settings.source(settings, _FIELD):
        why = next(iter(obstacles.values()))
        _warn_once(f"{describe(settings, _FIELD)} has no effect, so the whole cap is reserved: {why}")
    less = {card: size for card, size in less.items() if card not in obstacles}
    return replace(need, sizes={**whole, **less}, limits={card: whole[card] for card in less})


def require_cap(spec: JobSpec) -> None:
    """Refuse to launch a job that has a request, but no cap for any of its programs.

    A program that is already running may yet give `apply()` a cap, so there it is only a warning.
    """
    settings = spec.settings
    if not settings.memory_request or any(
        any(_settings.candidates(settings, field)) for field in _caps.FIELDS
    ):
        return
    if spec.reports_itself or spec.always_guarded or not _is_the_users_own(spec):
        return
    fault = f"{describe(settings, _FIELD)} needs a cap to borrow up to"
    if not spec.here:
        raise SettingsError(f"{fault}; add --memory or GPU_SHARE_MEMORY_LIMIT")
    _warn_once(f"{fault}, and this program has none so far; set GPU_SHARE_MEMORY_LIMIT")


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _is_the_users_own(spec: JobSpec) -> bool:
    """A figure that `auto` chose, or that a job inherited from one with a higher cap, is nobody's mistake."""
    sources = (_settings.source(spec.settings, field) for field in (_FIELD, *_caps.FIELDS))
    return not (_ledger.reservation.lineage(spec.environ) or any(LEARNED in source for source in sources))


def _refuse_above_cap(settings: Settings, asked: Mapping[Card, int], whole: Mapping[Card, int]) -> None:
    """A card on which a percent makes the request the larger just has the cap reserved, if another card will do."""
    above = [card for card, size in asked.items() if 0 < whole[card] < size]
    if len(above) == len(whole):
        card = max(above, key=whole.__getitem__)
        cap = describe(settings, "job_limit") if settings.job_limit else _caps.describe_limits(settings)
        if asked[card] > (card.total or 0):
            raise SettingsError(
                f"{describe(settings, _FIELD)} can never fit, since {card.name} has {mib(card.total)}; "
                f"write {whole[card] >> 20}MiB or less"
            )
        raise SettingsError(
            f"{describe(settings, _FIELD)} is above the cap of {mib(whole[card])}, by {cap}; "
            "lower the request, or raise the cap"
        )


def obstacle_on(card: Card) -> str:
    """Why no job can borrow on this card, if none can."""
    if card.vendor != _devices.NVIDIA:
        return "borrowing needs the guard, which is for NVIDIA's GPUs"
    if card.exclusive and not _devices.has_mps():
        return f"{card.name} is in exclusive mode"
    return ""


def _obstacle(spec: JobSpec, card: Card) -> str:
    """Why the job could not be made to wait when it passes its request, if it could not."""
    if why := obstacle_on(card):
        return why
    if spec.settings.guard == "off":
        return f"borrowing needs the guard, which {describe(spec.settings, 'guard')} switches off"
    if spec.here and _library.is_too_late():
        return (
            "borrowing needs the guard, and the CUDA driver was loaded first; call gpu_share.apply() earlier"
        )
    try:
        _files.files(spec.environ)
    except Unavailable as error:
        return f"borrowing needs the guard: {error}"
    return ""
