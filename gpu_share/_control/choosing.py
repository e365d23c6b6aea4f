"""Which jobs and batches a command means, by IDs and labels. Only the user's own can be chosen."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpu_share._control import batches, jobs, pages
from gpu_share._control.batches import KnownBatch
from gpu_share._control.jobs import KnownJob
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._job.batches import BatchState
from gpu_share._ledger import Ledger
from gpu_share._ledger.record import user_name
from gpu_share._output import first_few


class Chosen(NamedTuple):
    """`jobs` leaves out those of the chosen `batches`."""

    jobs: list[KnownJob]
    batches: list[KnownBatch]


def choose(ledger: Ledger, ids: Sequence[str], labels: Sequence[str]) -> Chosen:
    """Raises SettingsError if an ID or a label names nothing, and GpuShareError for another user's."""
    if not (ids or labels):
        raise SettingsError("no job is named; give an ID from gpu-share status, or --label NAME")
    known = everything(ledger)
    found = [by_id(known, given) for given in ids] + [
        each for label in labels for each in _by_label(known, label)
    ]
    whole = {each.id: each for each in found if isinstance(each, KnownBatch)}
    inside = {job_id for batch in whole.values() for job_id in batch.state.jobs}
    single = {each.id: each for each in found if isinstance(each, KnownJob) and each.id not in inside}
    return Chosen(list(single.values()), list(whole.values()))


def everything(ledger: Ledger) -> list[KnownJob | KnownBatch]:
    return [*all_jobs(ledger), *batches.of_ledger(ledger)]


def jobs_of(ledger: Ledger, states: Iterable[BatchState]) -> list[KnownJob]:
    """The jobs of these batches that run or wait on this machine."""
    ids = {job_id for state in states for job_id in state.jobs}
    return [job for job in all_jobs(ledger) if job.id in ids]


def all_jobs(ledger: Ledger) -> list[KnownJob]:
    return jobs.gather(ledger.entries(), pages.read_all())


def by_id(known: Sequence[KnownJob | KnownBatch], given: str) -> KnownJob | KnownBatch:
    """The one whose ID begins so."""
    if not given.strip():  # most likely an unset shell variable, and every ID begins with nothing
        raise SettingsError("the ID is empty; take one from gpu-share status")
    found = [each for each in known if each.id.startswith(given.strip().lower())]
    if not found:
        is_label = any(each.label == given for each in known)
        cure = "that is a label, so write --label before it" if is_label else "see gpu-share status"
        raise SettingsError(f"no job's ID begins with {given[:64]!r}; {cure}")
    if found[1:]:
        some = first_few([each.id for each in found])
        raise SettingsError(f"{len(found)} IDs begin with {given!r} ({some}); write more of one")
    (one,) = found
    if one.uid != os.geteuid():
        kind, owner = "batch" if isinstance(one, KnownBatch) else "job", user_name(one.uid)
        raise GpuShareError(f"{kind} {one.id} belongs to {owner}, and only its owner controls it; ask them")
    return one


def _by_label(known: Sequence[KnownJob | KnownBatch], label: str) -> list[KnownJob | KnownBatch]:
    if found := [each for each in known if label and each.label == label and each.uid == os.geteuid()]:
        return found
    raise SettingsError(f"none of your jobs has the label {label[:100]!r}; see gpu-share status")
