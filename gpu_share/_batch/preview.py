"""What `--dry-run` tells: the cap that each line would get, and why. Nothing is started or written."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpu_share import _caps, _devices, _settings
from gpu_share._batch.joblist import ListedJob
from gpu_share._batch.plans import JobPlan, Planner
from gpu_share._errors import SettingsError
from gpu_share._job import learned
from gpu_share._masking import mask


class Forecast(NamedTuple):
    """What would become of one line."""

    line: int
    command: str
    #: Whether `--resume` would pass over it.
    skipped: bool
    #: Its limit as it would be written.
    memory: str | None
    #: That in bytes: one figure for each size of card that could take the job.
    caps: list[int]
    reason: str


def forecasts(
    jobs: Sequence[ListedJob], planner: Planner, succeeded: Collection[str], *, is_local: bool
) -> Iterator[Forecast]:
    """In the order of the list. A cluster's cards are not known here, so its jobs have no `caps`."""
    for job in jobs:
        known = functools.partial(Forecast, job.line, mask(job.command), job.key in succeeded)
        if job.key in succeeded:
            yield known(None, [], "skipped, since it has succeeded")
        elif not job.uses_gpu:
            yield known(None, [], "it needs no GPU, and takes no room")
        else:
            plan = planner.plan(job)
            yield known(plan.memory, _caps_on_cards(plan) if is_local else [], _reason(job, plan))


@functools.lru_cache
def _caps_on_cards(plan: JobPlan) -> list[int]:
    sizes, numbering = set(), _devices.selected()
    for card in _devices.allowed():
        with contextlib.suppress(SettingsError):  # the card is too small
            sizes.add(card.total and _caps.reservation(plan.settings, numbering.index(card), card))
    return sorted(filter(None, sizes))


def _reason(job: ListedJob, plan: JobPlan) -> str:
    limits = list(_caps.limits(plan.settings))
    reasons = {
        field: _settings.describe(plan.settings, field)
        for field in ("job_limit", *limits, "memory_request")
        if getattr(plan.settings, field)
    }
    if request := learned.describe_request(plan.settings):
        reasons["memory_request"] = request
    for field in [field for field in reasons if job.sets(field) or (field == "job_limit" and job.memory)]:
        reasons[field] = f"the line's {reasons[field]}"
    return "; ".join(reasons.values()) or f"no limit is set for {job.program or 'it'}"
