"""From settings to a request."""

import os
from collections.abc import Mapping

from gpu_share import _caps, _devices, _settings
from gpu_share._devices import Card, allotment, visibility
from gpu_share._devices.filters import Filter
from gpu_share._errors import GpuShareError, OversubscriptionError, SettingsError
from gpu_share._ledger.queue import Request
from gpu_share._log import log
from gpu_share._settings import Settings
from gpu_share._sizes import mib

_ANY_CARD = Filter()


def request(
    settings: Settings,
    *,
    gpus: int = 1,
    policy: str = "spread",
    only: Filter = _ANY_CARD,
    command: str = "",
    environ: Mapping[str, str] = os.environ,
) -> Request | None:
    """What a job with these settings needs: JOB_LIMIT, or else its cap, or else a card but no room.

    Raises SettingsError if no card could ever meet it. With nothing to reserve on, this says so and returns
    None; having no GPU raises under REQUIRE_GPU.
    """
    allowed = _devices.allowed(environ)
    if not allowed:
        go_without_gpu(settings, environ)
        return None
    cards = _filtered(allowed, only)
    if all(card.total is None for card in cards):
        log.warning("the driver does not tell the size of %s; running without a reservation", cards[0].name)
        return None
    sizes = _sizes(settings, cards, _devices.selected(environ))
    if gpus > 1:
        sizes = _able_to_team(sizes, gpus)
    return Request(sizes, gpus, policy, command)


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
            size = _size(settings, numbering.index(card), card) if card.total else None
        except SettingsError as refusal:
            refusals[card.total or 0] = refusal
            continue
        if size is not None:
            sizes[card] = size
    if refusals and not sizes:
        raise refusals[max(refusals)]
    if not sizes:
        named = _caps.describe_limits(settings)
        raise SettingsError(f"{named} names none of the GPUs that this job may use; see gpu-share devices")
    return sizes


def _size(settings: Settings, index: int, card: Card) -> int | None:
    """None for a card that the limits leave out: a job is never placed where it would be uncapped."""
    total = card.total or 0
    cap = _caps.cap(settings, index, card)
    if cap is None and _caps.limits(settings):
        return None
    whole_job = settings.job_limit.amount(index, card.uuid) if settings.job_limit else None
    size = whole_job.of(total) if whole_job else cap.size if cap else 0
    if size > total and not settings.unified_memory:
        raise OversubscriptionError(
            f"{_settings.describe(settings, 'job_limit')} is more than the {mib(total)} of GPU {index} "
            f"({card.name}); write less, or set {_settings.variable('unified_memory')}=true"
        )
    return total if card.exclusive and not _has_mps() else min(size, total)


def _has_mps() -> bool:
    """An MPS server lets many processes onto a card in exclusive mode."""
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    return os.path.exists(os.path.join(folder, "control"))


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
            f"and this job may use {max(map(vendors.count, vendors), default=0)} such; write --gpus {most}"
        )
    return able
