"""Lets `status`, `set` and `cancel` reach a running batch."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_share import _ledger
from gpu_share._batch.scheduler import Scheduler
from gpu_share._history.record import storable
from gpu_share._job.batches import BatchFolder, BatchState, Order
from gpu_share._log import log
from gpu_share._masking import mask
from gpu_share._os import proc
from gpu_share._page import folder
from gpu_share._settings import Settings


@contextlib.contextmanager
def reachable(batch: Scheduler, source: str, logs: Path, settings: Settings) -> Iterator[Callable[[], None]]:
    """Gives the batch an ID. Call what this yields between the batch's steps, to obey orders and publish its state."""
    known = BatchState(
        id=folder.new_job_id(),
        label=settings.label or mask(os.path.basename(source)),
        source=mask(source),
        ledger=os.path.realpath(_ledger.Ledger(settings.state_dir).folder.path),
        process=proc.identity(os.getpid()) or "",
        namespace=str(proc.namespace()),
        since=time.time(),
        logs=os.path.realpath(logs),
    )
    try:
        own = BatchFolder(known.id)
    except OSError as error:
        log.warning("status, set and cancel cannot reach this batch as a whole: %s", error)
        yield lambda: None
        return

    def exchange() -> None:
        for order in own.take_orders():
            _obey(batch, order)
        own.publish(_state(batch, known))

    with contextlib.closing(own):
        exchange()
        yield exchange


def _obey(batch: Scheduler, order: Order) -> None:
    if order.width is not None:
        batch.width = order.width
        log.info("the batch %s", f"now runs at most {order.width} at once" if order.width else "is paused")
    if order.priority is not None:
        batch.priority = order.priority
        log.info("the batch now has priority %d", order.priority)
    if order.grace is not None:
        batch.cancel(order.grace)
        log.info("the batch was cancelled, and is stopping its jobs")


@functools.lru_cache(maxsize=1)  # the state is worked out ten times a second
def _shown(line: str) -> str:
    return storable(line)


def _state(batch: Scheduler, known: BatchState) -> BatchState:
    jobs, left = batch.executor.job_ids(), batch.seconds_left()
    waiters = ((job_id, each.job.command) for job_id, each in jobs.items() if each not in batch.running)
    next_job, next_line = next(waiters, ("", ""))
    return known._replace(
        activity=batch.activity,
        width=batch.width,
        priority=batch.priority,
        running=len(batch.running),
        waiting=batch.waiting,
        done=len(batch.results) - batch.total + batch.done - batch.failed,
        failed=batch.failed,
        seconds_left=None if left is None else round(left),
        jobs=list(jobs),
        with_own_priority=[job_id for job_id, attempt in jobs.items() if attempt.job.sets("priority")],
        next_job=next_job,
        next_line=_shown(next_line),
    )
