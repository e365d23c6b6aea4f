"""`--mps` for one job: the variables that make its processes clients, or the reason why they cannot be."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_share import _devices, _env, _ledger
from gpu_share._devices import Card, cuda_driver
from gpu_share._devices.visibility import CUDA
from gpu_share._job import needs, reserving, room
from gpu_share._job.spec import JobSpec
from gpu_share._log import log
from gpu_share._mps import joining
from gpu_share._mps.joining import NoMpsError
from gpu_share._os import mps
from gpu_share._page import Page
from gpu_share_adapters.guard import GuardStatus


def variables(
    spec: JobSpec, pages: Sequence[Page], guard: GuardStatus, environ: Mapping[str, str]
) -> dict[str, str]:
    """What to add to `environ`, with which the job's processes start. The guard reads it when CUDA starts."""
    if not spec.settings.mps:
        return {_env.MPS: ""}
    if not (cards := _devices.visible(environ)):
        return {}
    try:
        # Our reasons do not hold for a daemon that is provided. The guard says whether a process has joined it.
        if guard.active and (folder := joining.existing(environ)):
            return {_env.MPS: folder}
        card = _only_card(spec, cards, pages, guard)
        _check_room(replace(spec, environ=_outside_reservations(environ)), pages)
        job = next((page for page in pages if page.limits.is_job), pages[0])
        daemon = joining.join(card, job.folder, _ledger.Ledger(spec.settings.state_dir, spec.environ))
    except NoMpsError as reason:
        log.warning("this job runs with time slices, not MPS: %s", reason)
        is_kept_away = isinstance(reason, joining.ForeignServerError) and not cards[0].exclusive
        return {_env.MPS: ""} | ({mps.PIPE_FOLDER: os.devnull} if is_kept_away else {})
    # The daemon has only this card, so an index would mean another. The guard does the same for a placed job.
    needs_name = len(_devices.everything()) > 1 and not pages[0].limits.cards
    return {_env.MPS: daemon.folder} | ({CUDA: card.uuid} if needs_name else {})


def _only_card(spec: JobSpec, cards: Sequence[Card], pages: Sequence[Page], guard: GuardStatus) -> Card:
    """Raises NoMpsError."""
    if len(cards) > 1:
        raise NoMpsError(
            f"it sees {len(cards)} GPUs, and a server has one; give it one with {CUDA} or `gpu-share run --gpus 1`"
        )
    joining.check(cards[0])
    if not (guard.active and pages):
        raise NoMpsError(f"that needs the guard, and {guard.reason}")
    if spec.here and cuda_driver.count() is not None:
        raise NoMpsError("CUDA has started already; call gpu_share.apply() earlier")
    return cards[0]


def _check_room(spec: JobSpec, pages: Sequence[Page]) -> None:
    """The server stays for as long as the job does, so a job that may ask for more must not need the server's room."""
    reserved = next((page.limits.room for page in pages if page.limits.room), None)
    is_pending = reserving.is_pending(pages)
    if not reserved or not (is_pending or reserved.limits):
        return
    if not reserved.sizes:
        raise NoMpsError("it waits for room, so its GPU is not known yet; start it with gpu-share run")
    # The ledger knows a borrower's limit, and starts no server in that room. Only one that runs already can be in it.
    need = needs.whole(spec) if is_pending else None
    size = (
        max(need.sizes.values())
        if need
        else max(dict(reserved.limits).values(), default=0) - mps.SERVER_MEMORY
    )
    if (most := room.most(spec)) and size > most.size:
        raise joining.no_room()


def _outside_reservations(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name != _env.RESERVATIONS}
