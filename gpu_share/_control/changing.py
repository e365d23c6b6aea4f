"""Giving a job another cap, request or priority."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpu_share import _caps, _devices
from gpu_share._control import pages, processes, report, requests
from gpu_share._control.jobs import KnownJob
from gpu_share._control.pages import PageReading
from gpu_share._devices import Card
from gpu_share._errors import GpuShareError, SettingsError
from gpu_share._history.record import BY_SET
from gpu_share._ledger import Bursts, Lease, Ledger
from gpu_share._ledger.folder import STUCK_SECONDS
from gpu_share._ledger.record import WORKING
from gpu_share._log import log
from gpu_share._mps.watch import refuse_servers_room
from gpu_share._page import Bound, Limits, Rule
from gpu_share._page.folder import GUARD
from gpu_share._page.limits import MISTAKE, read_limit, spell_limit
from gpu_share._sizes import Amount, Limit, mib

_TRIM_SECONDS = 2.0
_EACH_PROCESS = ("memory_limit", "memory_fraction", "job_limit")


def set_priority(ledger: Ledger, job: KnownJob, priority: int) -> None:
    """It orders the job's kernels, its present wait, and those that it makes to grow or to wake."""
    has_guard = job.page and os.path.exists(os.path.join(job.page.folder, GUARD))
    if not (job.entry or has_guard):
        raise GpuShareError(
            f"job {job.id} has neither a reservation nor the guard, so no priority applies to it; start it with "
            "gpu-share run and a cap"
        )
    if job.entry:
        _set_place_in_queue(ledger, job, job.entry.name, priority)
    if job.page:
        try:
            with pages.opened(job.page.folder) as page:
                page.change(page.limits.with_priority(priority))
        except (OSError, ValueError) as error:
            raise GpuShareError(f"job {job.id} has ended, or its limits cannot be changed: {error}") from None
    elif not job.is_waiter:
        log.warning(
            "job %s runs in another container, so only its waits get the new priority; to order its kernels too, "
            "use set where it runs",
            job.id,
        )


def _set_place_in_queue(ledger: Ledger, job: KnownJob, record: str, priority: int) -> None:
    with ledger.folder.locked(STUCK_SECONDS) as directory:
        entries = ledger.folder.entries(directory)
        names = [entry.name for entry in entries if record in (entry.name, entry.record.grows)]
        for name in names:
            ledger.folder.change(name, priority=priority)
    if not names:
        raise GpuShareError(f"job {job.id} has ended")


def set_memory(
    ledger: Ledger, job: KnownJob, amount: Amount | None, timeout: float | None, request: Amount | None = None
) -> str:
    """Change the cap, the request or both, and say what holds now.

    Room is reserved before either rises and given back after it falls, so an interruption overbooks nothing.
    """
    page = page_to_change(job)
    cards = _cards(job, page)
    bound = amount and Bound(Limit.everywhere(amount), f"--memory {amount}{BY_SET}")
    sizes = _sizes(amount, cards) if amount else {}
    whole = {card.uuid: sizes[card.uuid] for card in cards if sizes and job.entry and _is_shared(card, page)}
    refuse_servers_room(page.folder, whole)
    bursts = requests.after_change(ledger, job, page, cards, whole, request)
    room = {**whole, **bursts.request}
    with contextlib.ExitStack() as stack:
        lease = job.entry and stack.enter_context(Lease(os.path.join(ledger.folder.path, job.entry.name)))
        _refuse_below_nested(ledger, job, room)
        has_room = not lease or _reserve(lease, room, bursts, timeout)
        _rewrite(page, bound, request, room, bursts, cards)
        is_pending = _trim(page, cards)
        if lease and any(size < lease.sizes[uuid] for uuid, size in whole.items()):
            # Once a job has rested, grown or borrowed, its supervisor makes the ledger follow the page.
            lease.cut({} if lease.record.cap else whole)
    if sizes:
        _say_what_cannot_follow(job, page, sizes, cards)
    shown, requested = (
        " and ".join(dict.fromkeys(map(mib, each.values()))) for each in (sizes, bursts.request)
    )
    if is_pending and sizes:
        return f"has a cap of {shown}, but still holds more; it gets no further memory until it is below that"
    parts = [f"a cap of {shown}"] * bool(sizes) + [f"a request of {requested}"] * bool(request)
    return f"has {' and '.join(parts)}" + (
        "" if has_room else ", and waits for that room when it works again"
    )


def _is_shared(card: Card, page: PageReading) -> bool:
    """A card in exclusive mode is held whole, except under MPS. The job may have a daemon that we do not see."""
    admitted = dict(page.limits.room.sizes).get(card.uuid, 0) if page.limits.room else 0
    return not card.exclusive or _devices.has_mps() or 0 < admitted < (card.total or 0)


def with_cap(limits: Limits, bound: Bound, in_force: Collection[str]) -> Limits:
    """The limit that the job was started with, replaced. Pure.

    That is the job's own if it has one. Otherwise it is each process's: the general rule, and the overrides
    whose values are `in_force`. Those of programs that do not run now stay.
    """
    if limits.job_limit:
        return replace(limits, job_limit=bound)

    def changed(rule: Rule) -> Rule:
        is_cap = rule.setting in _EACH_PROCESS and rule.value not in ("", MISTAKE)
        applies = is_cap and (not rule.program or rule.value in in_force)
        return rule._replace(value=spell_limit(bound.limit), source=bound.source) if applies else rule

    rules = tuple(map(changed, limits.rules))
    has_cap = any(rule.source == bound.source for rule in rules)
    return replace(limits, rules=rules) if has_cap or not limits.is_job else replace(limits, job_limit=bound)


def page_to_change(job: KnownJob) -> PageReading:
    """Raises GpuShareError for a job whose cap cannot be changed from here."""
    if job.is_waiter:
        raise GpuShareError(f"job {job.id} still waits; cancel it, and start it again with the new size")
    if not job.page:
        raise GpuShareError(
            f"job {job.id} cannot be changed from here: it has no cap, or runs in another container or under an "
            "earlier gpu-share. Use set where it runs, or start it again with the new size"
        )
    if not job.entry and os.path.exists(record := job.page.limits.about.record):
        raise GpuShareError(
            f"job {job.id} has its reservation in another ledger, {os.path.dirname(record)}; run set with the "
            "job's GPU_SHARE_STATE_DIR"
        )
    return job.page


def _cards(job: KnownJob, page: PageReading) -> list[Card]:
    """Those that the job was given, or else is on, or else may come to use."""
    cards = [card for card in _devices.everything() if card.total]
    given = job.entry.record.sizes if job.entry else page.limits.cards
    used = [card for card in cards if any(member.is_on(card.uuid) for member in page.members)]
    found = [card for card in cards if card.uuid in given] if given else used or cards
    if len(found) < max(1, len(given)):
        raise GpuShareError(f"the GPUs of job {job.id} cannot be seen from here; use set where it runs")
    return found


def _sizes(amount: Amount, cards: Sequence[Card]) -> dict[str, int]:
    sizes = {card.uuid: amount.of(card.total or 0) for card in cards}
    for card in cards:
        if sizes[card.uuid] > (card.total or 0):
            raise SettingsError(
                f"--memory {amount} is more than the {mib(card.total)} of {card.name}; write less"
            )
        if sizes[card.uuid] <= _caps.stacks(card):
            least = mib(2 * _caps.stacks(card))
            raise SettingsError(
                f"--memory {amount} is less than a context, about {least}; write at least that"
            )
    return sizes


def _reserve(lease: Lease, room: Mapping[str, int], bursts: Bursts, timeout: float | None) -> bool:
    """Wait for the room, so that the job need not. False if it rests or is parked, and so should hold none."""
    record = lease.record
    if record.state != WORKING and not record.limit:
        return False
    if any(size > record.sizes[uuid] for uuid, size in room.items()) or not bursts.are_within(record):
        with lease.grow(room, optional=True, bursts=bursts) as growth:
            growth.wait(timeout)
    return True


def _refuse_below_nested(ledger: Ledger, job: KnownJob, sizes: Mapping[str, int]) -> None:
    inside = [e.record for e in ledger.entries() if job.entry and e.record.parent == job.entry.name]
    for uuid, size in sizes.items():
        held = sum(record.sizes.get(uuid, 0) for record in inside if record.held)
        if size < (needed := max([held, *(record.sizes.get(uuid, 0) for record in inside)])):
            raise GpuShareError(
                f"jobs inside job {job.id} hold or wait for {mib(needed)}; write at least that, or cut them first"
            )


def _rewrite(
    page: PageReading,
    bound: Bound | None,
    request: Amount | None,
    room: Mapping[str, int],
    bursts: Bursts,
    cards: Sequence[Card],
) -> None:
    """A process with settings of its own has a page of its own, which repeats the caps of each process."""
    inner = [] if page.limits.job_limit else pages.read_inside(page)
    for reading in (*inner, page):
        try:
            with pages.opened(reading.folder) as opened:
                limits = with_cap(opened.limits, bound, _in_force(reading, cards)) if bound else opened.limits
                limits = requests.with_request(limits, request) if request else limits
                most = {uuid: size for uuid, size in bursts.limit.items() if size > room[uuid]}
                opened.change(
                    limits.with_room({**dict(limits.room.sizes), **room}, most) if limits.room else limits
                )
        except (OSError, ValueError) as error:
            if reading is page:
                raise GpuShareError(f"the job's cap cannot be changed; has it ended? ({error})") from None


def _in_force(page: PageReading, cards: Sequence[Card]) -> set[str]:
    """The values of the rules that give a living member its cap."""
    values = {
        r.value for r in page.limits.rules if r.setting in _EACH_PROCESS and r.value not in ("", MISTAKE)
    }

    def sizes(value: str, card: Card) -> set[int]:
        return {amount.of(card.total or 0) for _, amount in read_limit(value).entries}

    on_cards = [(member.cap, card) for member in page.members for card in cards if member.is_on(card.uuid)]
    return {value for value in values if any(cap in sizes(value, card) for cap, card in on_cards)}


def _trim(page: PageReading, cards: Sequence[Card]) -> bool:
    """Have the job give back its caches if it is above its cap, and say whether it still is."""

    def is_above() -> bool:
        now = pages.read(page.folder)
        return bool(now and report.is_pending(now, cards))

    if not is_above():
        return False
    with contextlib.suppress(OSError, ValueError), pages.opened(page.folder) as opened:
        opened.ask_to_trim()
    deadline = time.monotonic() + _TRIM_SECONDS
    while (above := is_above()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return above


def _say_what_cannot_follow(
    job: KnownJob, page: PageReading, sizes: Mapping[str, int], cards: Sequence[Card]
) -> None:
    if not os.path.exists(os.path.join(page.folder, GUARD)):
        log.warning("the job has no guard, so only its Python frameworks follow the new cap")
    if fixed := processes.fixed_frameworks(job):
        log.warning(
            "%s cannot follow: a limit fixed at the start is never raised, and memory once taken is kept; "
            "start the job again with the new size",
            " and ".join(fixed),
        )
    own = page.limits.bounds(())[:-1] if page.limits.job_limit else []
    outer = [each.limits.job_limit for each in map(pages.read, page.limits.within) if each]
    for card in cards:
        lowest = _caps.lowest(filter(None, [*own, *outer]), 0, card)
        if lowest and lowest[0] < sizes[card.uuid]:
            log.warning("each of its processes still has at most %s, by %s", mib(lowest[0]), lowest[1])
            return
