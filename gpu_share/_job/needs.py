"""From a job's settings to its request for room."""

import os
from collections.abc import Mapping
from dataclasses import replace

from gpu_share import _caps, _devices, _ledger, _page, _settings
from gpu_share._devices import Card, allotment, cuda_driver, visibility
from gpu_share._devices.filters import Filter
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._job import bursting
from gpu_share._job.spec import JobSpec
from gpu_share._ledger.queue import Request
from gpu_share._log import log
from gpu_share._page.limits import LATE
from gpu_share._settings import Settings


def seeks_place(spec: JobSpec) -> bool:
    """Whether a job chooses cards and waits for room. Inside a reservation, one that does not ask just shares it."""
    inside = _ledger.rejoin(spec.environ) or any(
        page.limits.room and page.limits.room.placing == LATE for page in _page.around(spec.environ)
    )
    if spec.reserve is not None:
        return spec.reserve
    is_capped = _caps.limits(spec.settings) or capped_programs(spec.settings)
    return not inside and (spec.settings.reserve or (not spec.here and bool(is_capped)))


def capped_programs(settings: Settings) -> list[str]:
    """The override keys of the programs that have a cap of their own. Each reserves it when it starts CUDA."""
    found = (program for field in _caps.FIELDS for _, program, _, _ in _settings.candidates(settings, field))
    return sorted(set(filter(None, found)))


def of(spec: JobSpec) -> Request | None:
    """What a job with these settings needs at first: its MEMORY_REQUEST, or else its `whole` need."""
    need = whole(spec)
    return need and bursting.with_request(need, spec)


def whole(spec: JobSpec) -> Request | None:
    """The most that a job with these settings needs: JOB_LIMIT, or else its cap, or else a card but no room.

    Raises SettingsError if no card could ever meet it. With nothing to reserve on, this says so and returns
    None; having no GPU raises under REQUIRE_GPU.
    """
    settings, environ = spec.settings, spec.environ
    allowed = _devices.allowed(environ)
    if not allowed:
        go_without_gpu(settings, environ)
        return None
    cards = _filtered(_still_open(allowed) if spec.here else allowed, spec.only)
    if all(card.total is None for card in cards):
        log.warning("the driver does not tell the size of %s; running without a reservation", cards[0].name)
        return None
    numbering = _devices.selected(environ)
    sizes = _sizes(settings, cards, numbering)
    if spec.gpus > 1:
        sizes = _able_to_team(sizes, spec.gpus)
    caps = {card: _caps.cap(settings, numbering.index(card), card) for card in sizes if settings.job_limit}
    lower = {
        card: cap.size for card, cap in caps.items() if cap and cap.size < sizes[card] and not card.exclusive
    }
    return Request(sizes, spec.gpus, spec.policy, spec.program, lower)


def named(need: Request, spec: JobSpec, job_id: str) -> Request:
    """A request with what the queue shows of its job, and orders it by."""
    return replace(
        need, program=spec.program, priority=spec.settings.priority, label=spec.label, job_id=job_id
    )


def check_unplaced(spec: JobSpec) -> None:
    """Refuse for a job that reserves nothing what placement would have refused."""
    settings, hidden = spec.settings, withheld(spec.environ)
    if not (hidden or settings.require_gpu or _caps.limits(settings)):
        return
    cards = [] if hidden else _devices.visible(spec.environ)
    if not cards:
        go_without_gpu(settings, spec.environ)
    left_out = [i for i, card in enumerate(cards) if _caps.cap(settings, i, card) is None and card.total]
    if left_out and _caps.limits(settings):
        if len(left_out) == len(cards):
            raise _names_none(settings)
        named = _caps.describe_limits(settings)
        fault = f"GPU {', '.join(map(str, left_out))} has no cap: {named} leaves it out"
        if not settings.lenient:
            raise SettingsError(
                f"{fault}; begin the limit with a size for the other GPUs, as in 100%,0=2GiB, "
                f"or hide them with {visibility.CUDA}"
            )
        log.warning("%s", fault)


def go_without_gpu(settings: Settings, environ: Mapping[str, str] = os.environ) -> None:
    """Say why the job gets no GPU, or raise under REQUIRE_GPU."""
    reasons = list(dict.fromkeys(_devices.obstacles(environ).values()))
    why = "; ".join(reasons) or _devices.failure() or "none was found"
    if settings.require_gpu:
        raise GpuShareError(f"there is no GPU ({why}), and {_settings.describe(settings, 'require_gpu')}")
    if _devices.failure() or (_devices.visible(environ) and not withheld(environ)):
        log.warning("no GPU can be reserved (%s); running without a reservation", why)
    else:
        log.warning("no GPU (%s); running on the CPU", why)


def withheld(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Variables for a job without a reservation, which hide its cards if none of them was given to us."""
    cards = _devices.visible(environ)
    if not cards or not all(allotment.not_given(card, environ) for card in cards):
        return {}
    return visibility.nothing(cards)


def _filtered(cards: list[Card], only: Filter) -> list[Card]:
    passed = [card for card in cards if not only.objection(card)]
    if not passed:
        reasons = dict.fromkeys(f"{card.name}: {only.objection(card)}" for card in cards)
        raise SettingsError(f"no GPU passes the filters ({'; '.join(reasons)}); see gpu-share devices")
    return passed


def _sizes(settings: Settings, cards: list[Card], numbering: list[Card]) -> dict[Card, int]:
    """The need on each card that could ever meet it."""
    sizes: dict[Card, int] = {}
    refusals: dict[int, SettingsError] = {}
    for card in cards:
        try:
            size = _caps.reservation(settings, numbering.index(card), card) if card.total else None
        except SettingsError as refusal:
            refusals[card.total or 0] = refusal
            continue
        if size is not None:
            sizes[card] = card.total or 0 if card.exclusive and not _devices.has_mps() else size
    if refusals and not sizes:
        raise refusals[max(refusals)]
    if not sizes:
        raise _names_none(settings)
    return sizes


def _names_none(settings: Settings) -> SettingsError:
    named = _caps.describe_limits(settings)
    return SettingsError(f"{named} names none of the GPUs that this job may use; see gpu-share devices")


def _still_open(cards: list[Card]) -> list[Card]:
    """Once CUDA has started, this process can no longer be moved to another card."""
    first = cuda_driver.card(0) if len(_devices.everything()) > 1 else None
    kept = [card for card in cards if first and card.uuid[4:] == first.uuid[4:]]
    if kept and len(cards) > 1:
        log.warning("CUDA has started, so GPU 0 is reserved and no other is hidden; call apply() earlier")
    return kept or cards


def _able_to_team(sizes: dict[Card, int], gpus: int) -> dict[Card, int]:
    """A job's cards are of one vendor, and MIG instances cannot work together."""
    vendors = [card.vendor for card in sizes if not card.parent]
    able = {
        card: size for card, size in sizes.items() if not card.parent and vendors.count(card.vendor) >= gpus
    }
    if not able:
        most = max(map(vendors.count, vendors), default=1)
        raise SettingsError(
            f"--gpus {gpus} can never be met: a job's GPUs must be whole cards of one vendor, each large enough, "
            f"and this job can get only {max(map(vendors.count, vendors), default=0)} of those; write --gpus {most}"
        )
    return able
