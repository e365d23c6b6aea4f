"""The environment of a job's processes: what they are given, and putting back what a launcher drops."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpu_share import _devices, _env, _page
from gpu_share._devices import Card
from gpu_share._devices.visibility import CUDA, HIP, ORDER, ROCR
from gpu_share._job import needs, pinning
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Reservation
from gpu_share._settings import Settings, for_children


def variables(
    spec: JobSpec, settings: Settings, cards: Sequence[Card], reservation: Reservation | None, *, hides: bool
) -> dict[str, str]:
    """What a job's processes get beside their pages: settings, cards and reservation.

    With `hides`, a job without cards does not see those that were never given to us.
    """
    found = for_children(settings)
    if cards:
        found |= pinning.variables(spec.environ)
        found |= _devices.variables(cards, settings.device_names, spec.environ)
    elif hides:
        found |= needs.withheld(spec.environ)
    return found | (reservation.variables if reservation else {})


def carry(environ: Mapping[Any, Any], own: Mapping[str, str]) -> Mapping[Any, Any]:
    """`environ` with what it lacks of the job, whose variables are in `own`. preload/programs.c is the twin."""
    found = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
    job = found.get(_env.JOB)
    if job == "":  # the program is meant to run outside the job
        return environ
    if job is None or own.get(_env.JOB, "").endswith(f":{job}"):  # filtered, or copied before our own page
        kept = (name for name in own if _env.is_ours(name) or name in (CUDA, ORDER, ROCR, HIP))
        found = {name: own[name] for name in kept} | found
        found |= {name: own[name] for name in (_env.JOB, _env.INHERITED) if name in own}
    return found | _page.variables(_page.around(found), found)
