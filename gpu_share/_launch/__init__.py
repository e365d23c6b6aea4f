"""Starting a capped job: its environment, and the launcher that stays with it."""

import os
from collections.abc import Mapping

from gpu_share import _ledger
from gpu_share._launch.supervisor import exit_like, find_fault, replace_with, supervise
from gpu_share._runtime import guarding
from gpu_share._settings import Settings

__all__ = ["exit_like", "find_fault", "job_environment", "replace_with", "supervise"]


def job_environment(
    settings: Settings, reservation: _ledger.Reservation | None, environ: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The whole environment of one job, in any language: its settings, its guard and its cards.

    Each call starts a new JOB_LIMIT. Start the job with `pass_fds=reservation.descriptors`.
    """
    if reservation is None:
        return guarding.child_environment(settings, {**environ, **_ledger.withheld(environ)})
    return guarding.child_environment(_ledger.pinned(settings, environ), {**environ, **reservation.variables})
