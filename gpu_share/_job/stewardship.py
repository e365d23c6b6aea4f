"""What a job's page says of its reservation, and the steward that keeps that true."""

import logging
import os
from collections.abc import Sequence

from gpu_share import _devices, _ledger
from gpu_share._errors import GpuShareError
from gpu_share._job import needs
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation
from gpu_share._log import log
from gpu_share._os import proc
from gpu_share._page import Page
from gpu_share._page.limits import PENDING, Room
from gpu_share._settings import Settings, describe
from gpu_share._steward.orders import Orders, Place


def room(spec: JobSpec, reservation: Reservation | None, around: Sequence[Page]) -> Room | None:
    """None for a job that neither has a reservation of its own nor is to get one."""
    if reservation:
        return Room(tuple(reservation.sizes.items()), "", _orders(spec).command())
    is_provided = not spec.cards and any(page.limits.room for page in around)
    place = _place(spec) if spec.waits_at_start and spec.settings.reserve and not is_provided else None
    return Room((), PENDING, _orders(spec, place).command()) if place else None


def attend(page: Page, spec: JobSpec, reservation: Reservation) -> None:
    """A job that may rest gets its steward now, so that no member has to wait for one. Others seldom need any."""
    reservation.name_page(page.folder)
    if spec.settings.idle == "keep":
        return
    if not page.has_guard:
        log.warning("GPU_SHARE_IDLE=%s needs the guard; this job keeps its room", spec.settings.idle)
        return
    try:
        _orders(spec).start(page.folder)
    except OSError as error:
        log.warning("the job keeps its room when it is idle: %s", error)


def mention_unreserved(settings: Settings, pages: Sequence[Page]) -> None:
    """A job is parked only for one that waits for its room, so it must have some."""
    if settings.idle == "park" and not any(page.limits.room for page in pages) and _devices.visible():
        log.warning(
            "%s only trims, since the job has no reservation; start it with gpu-share run, or set GPU_SHARE_RESERVE",
            describe(settings, "idle"),
        )


def is_pending(pages: Sequence[Page]) -> bool:
    """Whether a process under these pages is to be placed when it starts CUDA."""
    return next((page.limits.room.placing == PENDING for page in pages if page.limits.room), False)


def _orders(spec: JobSpec, place: Place | None = None) -> Orders:
    settings = spec.settings
    idle_after = None if settings.idle == "keep" else settings.idle_after
    return Orders(idle_after, settings.reserve_timeout, not log.isEnabledFor(logging.INFO), place)


def _place(spec: JobSpec) -> Place | None:
    """The program may never use a GPU, so having none is no news here, and a limit that fits none is no error."""
    if _ledger.rejoin(spec.environ) or not _devices.allowed(spec.environ):
        return None
    try:
        need = needs.of(spec)
    except GpuShareError as error:
        log.warning("nothing can be reserved: %s", error)
        return None
    if not need:
        return None
    return Place(
        _ledger.Ledger(spec.settings.state_dir, spec.environ).folder.path,
        {card.uuid: size for card, size in need.sizes.items() if card.vendor == _devices.NVIDIA},
        {card.uuid: size for card, size in need.process_caps.items()},
        spec.settings.priority,
        proc.identity(os.getpid()) or "",
    )
