"""Which setting a cap of a job comes from, and why the job was refused. A C program itself says only "error 2"."""

from collections.abc import Iterable
from typing import Any

from gpu_share import _caps, _devices, _process, _refusal
from gpu_share._history.record import storable
from gpu_share._page import Bound, Limits, Page, members, programs
from gpu_share._page.limits import BOUNDS, MISTAKE, Rule, read_limit
from gpu_share._sizes import mib
from gpu_share._supervisor.outcome import Refused


def last(page: Page) -> Refused | None:
    """The job's last refusal, if it has met one."""
    asked, held, others, cap = members.last_refusal(page.descriptor)
    if not (page.refusals and cap):
        return None
    limits = page.limits
    shared = [limits.job_limit] if others and limits.job_limit else []
    own = limits.bounds([_process.override_key(limits.about.label)])
    source = _source(cap, [*shared, *own, *_bounds(limits.rules)])
    unknown = "a limit inside the job" + (" or around it" if limits.within else "")
    # The job as a whole may have more than the process that was refused.
    is_whole = not others and (not limits.job_limit or _source(cap, [limits.job_limit]))
    what = f"{'the job' if is_whole else 'a process'} {_refusal.asking(asked, held, others)}"
    if limits.capped_programs and source in {rule.source for rule in limits.rules if not rule.program}:
        source = f"{source}{_misspelt_override(page)}"
    return Refused(cap, source or unknown, f"{what}, and {'their' if others else 'its'} cap is {mib(cap)}")


def full_card(page: Page) -> str:
    """What happened, if the job's last shortage of memory was the card's and not its cap's."""
    if not (found := members.full_card(page.descriptor)):
        return ""
    asked, free = found
    wanted = mib(asked) if asked > 0 else "memory"
    left = f", with only {mib(free)} free" if free >= 0 else ""
    return f"the card was full when the job asked for {wanted}{left}"


def if_failed(page: Page) -> list[str]:
    """The verdict and the reason for the history, should the job fail. Empty if it has never lacked memory."""
    if full := full_card(page):
        return ["failed" if page.refusals else "", full]
    refused = last(page)
    return ["", storable(f"{refused.account}, set by {refused.source}")] if refused else []


def overriding_cap(limits: Limits, highest: int | None) -> dict[str, Any]:
    """The cap for the history, if the highest that any process had is from an override. A job's own limit stands."""
    overrides = [] if limits.job_limit else _bounds(rule for rule in limits.rules if rule.program)
    source = highest and overrides and _source(highest, overrides)
    return {"cap": highest, "cap_source": storable(source)} if source else {}


def _misspelt_override(page: Page) -> str:
    """A remark if a refused program has no override, but one has nearly its name. Empty otherwise."""
    import difflib

    overridden = page.limits.capped_programs
    for use in programs.read(page.descriptor, len(members.read(page.descriptor))):
        if use.refusals and use.lineage and set(use.lineage).isdisjoint(overridden):
            key = use.lineage[0]
            if near := difflib.get_close_matches(key, overridden, n=1, cutoff=0.85):
                return f"; no override is for {key}, but one is for {near[0]}, which may be misspelt"
    return ""


def _bounds(rules: Iterable[Rule]) -> list[Bound]:
    caps = (rule for rule in rules if rule.setting in BOUNDS and rule.value not in ("", MISTAKE))
    return [Bound(read_limit(rule.value), rule.source) for rule in sorted(caps, key=lambda rule: rule.rank)]


def _source(size: int, bounds: Iterable[Bound]) -> str | None:
    """Of the first limit that comes to `size` on some card."""
    cards = list(enumerate(_devices.selected())) or [(0, _caps.ANY_CARD)]
    caps = (_caps.lowest([bound], index, card) for bound in bounds for index, card in cards)
    return next((cap[1] for cap in caps if cap and cap[0] == size), None)
