"""What a job's page and its supervisor are told of the job's reservation."""

from collections.abc import Sequence

from gpu_share import _devices, _ledger
from gpu_share._errors import GpuShareError
from gpu_share._job import bursting, needs
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._page import Page
from gpu_share._page.limits import PENDING, Room
from gpu_share._settings import Settings, candidates, describe
from gpu_share._supervisor.description import LateRequest


def room(spec: JobSpec, reservation: Reservation | None, around: Sequence[Page]) -> Room | None:
    """None for a job that neither has a reservation of its own nor is to get one."""
    timeout = spec.settings.reserve_timeout
    if reservation:
        return Room(tuple(reservation.sizes.items()), "", timeout, tuple(reservation.limits.items()))
    is_provided = not spec.cards and any(page.limits.room for page in around)
    waits_later = spec.waits_at_start and spec.settings.reserve and not is_provided
    request = late_request(spec) if waits_later else None
    if not request:
        return None
    shown = [card.uuid for card in spec.cards or _devices.everything()]
    has_no_choice = len(shown) == 1 and shown == list(request.sizes)
    return Room(((shown[0], 0),) if has_no_choice else (), PENDING, timeout)


def mention_if_idle_cannot_work(settings: Settings, pages: Sequence[Page]) -> None:
    """A job rests only through the guard. It is parked only for a job that waits for its room, so it must have some."""
    is_reserved = any(page.limits.room for page in pages)
    if settings.idle != "keep" and is_reserved and not pages[0].has_guard:
        log.warning(
            "%s has no effect without the guard, so this job keeps its memory while it is idle",
            describe(settings, "idle"),
        )
    elif settings.idle in ("swap", "park") and not is_reserved and _devices.visible():
        log.warning(
            "%s only gives back caches, since the job has no reservation; for that it needs a cap, and either "
            "GPU_SHARE_RESERVE=true or gpu-share run without --no-reserve",
            describe(settings, "idle"),
        )
    elif settings.release_after and not _may_leave_card(settings):
        log.warning("%s has no effect without --idle swap or park", describe(settings, "release_after"))


def _may_leave_card(settings: Settings) -> bool:
    """Whether any program of the job may."""
    return any(text.lower() in ("swap", "park") for _, _, text, _ in candidates(settings, "idle"))


def is_pending(pages: Sequence[Page]) -> bool:
    """Whether a process under these pages is to be placed when it starts CUDA."""
    return next((page.limits.room.placing == PENDING for page in pages if page.limits.room), False)


def late_request(spec: JobSpec) -> LateRequest | None:
    """The program may never use a GPU, so having none is no news here, and a limit that fits none is no error."""
    if _ledger.rejoin(spec.environ) or not _devices.allowed(spec.environ):
        return None
    try:
        need = needs.whole(spec)
    except GpuShareError as error:
        log.warning("nothing can be reserved: %s", error)
        return None
    if not need:
        return None
    need = bursting.with_request(need, spec)
    return LateRequest(
        _ledger.Ledger(spec.settings.state_dir, spec.environ).folder.path,
        {card.uuid: size for card, size in need.sizes.items() if card.vendor == _devices.NVIDIA},
        {card.uuid: size for card, size in need.process_caps.items()},
        spec.settings.priority,
        {card.uuid: size for card, size in need.limits.items()},
    )
