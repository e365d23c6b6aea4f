"""`gpu-share run` once its job has started: it passes signals on, and ends as the job did.

The settings, pydantic and NVML take about 20 MiB, and are of no more use by then. So when the job has run for a
while, `run` replaces itself with a Python that imports only this module. It keeps its PID and its child.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from gpu_share import _env, _refusal
from gpu_share._history.spool import OpenRecord
from gpu_share._job import first_process, launching
from gpu_share._job.running import RunningJob
from gpu_share._job.signals import Signals
from gpu_share._log import log
from gpu_share._os import detached, proc
from gpu_share._page import Page
from gpu_share._supervisor import description
from gpu_share._supervisor.link import CHECK_SECONDS, SupervisorLink

_SLIMS_AFTER_SECONDS = 3.0


def see_through(job: RunningJob, *, may_slim: bool = True) -> NoReturn:
    """Wait for a job in the foreground."""

    def tick() -> float:
        nonlocal may_slim
        if may_slim and time.monotonic() - job.since > _SLIMS_AFTER_SECONDS:
            may_slim = False
            with contextlib.suppress(OSError):
                _slim(job)
        return CHECK_SECONDS

    with contextlib.closing(job):
        outcome = job.wait(tick)
    if outcome.refused_by:
        log.error("%s; %s", outcome.refused_by.account, _refusal.possible_cure(outcome.refused_by.source))
    if outcome.full_card:
        log.error("%s; `gpu-share status` shows what other programs hold", outcome.full_card)
    launching.exit_like(outcome.status)


def _slim(job: RunningJob) -> None:
    """Returns only if that cannot be done. The signals stay blocked throughout, so none is lost."""
    command = detached.python(__name__)
    if not (command and job.page and job.supervisor and job.signals) or first_process.relays(os.environ):
        return
    if job.signals.interrupted_by:  # the job is about to end
        return
    import tempfile

    # The job's folder may be removed at any moment, and then we must still be able to put it back.
    with tempfile.TemporaryFile(dir=os.path.dirname(job.page.folder)) as saved:
        saved.write(job.page.saved())
        saved.seek(0)
        _become(command, job, saved.fileno())


def _become(command: Sequence[str], job: RunningJob, saved_page: int) -> NoReturn:
    assert job.page
    assert job.supervisor
    held = job.reservation.descriptors if job.reservation else ()
    state = {
        "description": job.description.encode(),
        "page": [job.page.folder, job.page.descriptor, saved_page],
        "record": job.record and [job.record.path, job.record.descriptor],
        "supervisor": job.supervisor.connection,
        "held": held,
        "since": job.since,
        "name": os.fsdecode(proc.read("/proc/self/comm").rstrip(b"\n")),
        "log_level": log.level,
    }
    record = [job.record.descriptor] if job.record else []
    for descriptor in (job.page.descriptor, saved_page, *job.supervisor.connection[1:], *held, *record):
        os.set_inheritable(descriptor, True)
    # Our own words stay on the command line, so that `pgrep -f "gpu-share run"` still finds us.
    os.execve(command[0], [*command, *sys.orig_argv[1:]], {**os.environ, _env.LAUNCHER: json.dumps(state)})


def main(*_: str) -> NoReturn:
    """Go on where `_slim` left off."""
    state = json.loads(os.environ.pop(_env.LAUNCHER))
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb") as file:
        file.write(os.fsencode(state["name"]))
    log.setLevel(state["log_level"])
    folder, descriptor, saved_page = state["page"]
    with open(saved_page, "rb") as saved:
        page = Page(folder, descriptor, saved.read())
    job = RunningJob(
        description.decode(state["description"]),
        page,
        OpenRecord(*state["record"]) if state["record"] else None,
        SupervisorLink(connection=tuple(state["supervisor"])),
        Signals(),
        held=state["held"],
        since=state["since"],
    )
    job.hand_to_supervisor()
    see_through(job, may_slim=False)
