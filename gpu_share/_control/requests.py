"""What `set` makes of a job's request."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_share._control.jobs import KnownJob
from gpu_share._control.pages import PageReading
from gpu_share._devices import Card
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._history.record import BY_SET
from gpu_share._job import bursting
from gpu_share._ledger import Bursts, Ledger
from gpu_share._page import Limits, Rule
from gpu_share._page.folder import GUARD
from gpu_share._page.limits import Room, spell_limit
from gpu_share._sizes import Amount, Limit, mib


def after_change(
    ledger: Ledger,
    job: KnownJob,
    page: PageReading,
    cards: Sequence[Card],
    caps: Mapping[str, int],
    request: Amount | None,
) -> Bursts:
    """The job's request and limit, given new `caps`, a new `request` or both. Empty for a job that has no request."""
    now = _in_force(job, page.limits.room)
    if not (request or now.limit):
        return Bursts()
    if request:
        _refuse_if_unable(ledger, job, page, cards)
    held = dict(page.limits.room.sizes) if page.limits.room else {}
    limit = {**held, **now.limit, **caps}
    asked = {card.uuid: max(1, request.of(card.total or 0)) for card in cards} if request else now.request
    for uuid, size in asked.items():
        if not limit.get(uuid):
            raise SettingsError(f"job {job.id} has no cap of its own to borrow up to; give --memory too")
        if size > limit[uuid]:
            cure = "lower it, or raise the cap with --memory" if request else "lower that too, with --request"
            raise SettingsError(
                f"the request of {mib(size)} would be above the cap of {mib(limit[uuid])}; {cure}"
            )
    return Bursts(asked, {uuid: limit[uuid] for uuid in asked})


def with_request(limits: Limits, request: Amount) -> Limits:
    """The rules with one request for all programs. Pure."""
    rule = Rule(
        "memory_request", 0, "", spell_limit(Limit.everywhere(request)), f"--request {request}{BY_SET}"
    )
    return replace(limits, rules=(rule, *(each for each in limits.rules if each.setting != rule.setting)))


def _in_force(job: KnownJob, room: Room | None) -> Bursts:
    """A job whose only caps are overrides was admitted with nothing, so only its record tells."""
    if room and room.limits:
        return Bursts({uuid: dict(room.sizes)[uuid] for uuid, _ in room.limits}, dict(room.limits))
    return Bursts(job.entry.record.request, job.entry.record.limit) if job.entry else Bursts()


def _refuse_if_unable(ledger: Ledger, job: KnownJob, page: PageReading, cards: Sequence[Card]) -> None:
    if not job.entry:
        raise GpuShareError(f"job {job.id} has no reservation; start it again with gpu-share run --request")
    has_guard = os.path.exists(os.path.join(page.folder, GUARD))
    obstacles = [*map(bursting.obstacle_on, cards), "" if has_guard else "it runs without the guard"]
    if why := next(filter(None, obstacles), ""):
        raise GpuShareError(f"job {job.id} cannot borrow: {why}; change its cap with --memory instead")
    if any(entry.record.parent == job.entry.name for entry in ledger.entries()):
        raise GpuShareError(
            f"jobs inside job {job.id} draw on its whole cap; give the request to those instead"
        )
