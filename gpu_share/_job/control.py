"""Which control page a job gets, and whether the guard is in it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_share import _caps, _devices, _env, _page
from gpu_share._devices import NVIDIA, Card
from gpu_share._devices.visibility import CUDA
from gpu_share._job import reserving, rules, supervising
from gpu_share._job.spec import JobSpec
from gpu_share._ledger import Ledger, Reservation
from gpu_share._ledger.queue import LONGEST_NAME
from gpu_share._page import Limits, Page, Rule
from gpu_share._page.limits import BOUNDS, MISTAKE, About, Precedence, read_limit, spell_limit
from gpu_share._settings import describe, programs
from gpu_share._supervisor import link
from gpu_share_adapters.guard import GuardStatus, Unavailable, _files, _pages

# The settings that give the guard something to do.
_GUARDED = (*BOUNDS, "unified_memory", "pool_retain", "lean_context", "idle")
# The pages that this process has made for its own settings. Changing back to the same reuses one.
_own: dict[tuple[Limits, bool], Page] = {}
# The page of the job that this process has started, by its PID: a forked child has not started it.
_own_jobs: dict[int, Page] = {}


def own_job(spec: JobSpec, *, reserves: bool) -> Page | None:
    """The page of the job that this very process has started, if `spec` only adds to that job.

    A process is capped at its start and may reserve later, and that is one job. A second reservation or a second
    JOB_LIMIT starts a job inside the first, since both must hold.
    """
    page = (
        next((each for each in _page.around(spec.environ) if each.limits.is_job), None) if spec.here else None
    )
    if not page or page is not _own_jobs.get(os.getpid()):
        return None
    limits, job_limit = page.limits, spell_limit(spec.settings.job_limit)
    has_other_limit = limits.job_limit and job_limit not in ("", limits.first_job_limit)
    return None if has_other_limit or (reserves and limits.about.record) else page


def pages_for(
    spec: JobSpec,
    job: Page | str,
    cards: Sequence[Card],
    reservation: Reservation | None,
    environ: Mapping[str, str],
) -> tuple[Page | None, list[Page], GuardStatus]:
    """The pages of a process on `cards` that starts with `environ`. `job` is what `own_job` gave, or a new ID.

    Returns the job's own page if it is new or has changed, and all the pages, innermost first.
    """
    inherited = _page.around(environ)
    is_own = spec.here and inherited and inherited[0] in _own.values() and not inherited[0].limits.is_job
    around = inherited[1:] if is_own else inherited
    limits = _limits(spec, cards, reservation, around, environ)
    files, status = _guard(spec, limits, environ, wanted=any(page.has_guard for page in around))
    extended = job if isinstance(job, Page) and limits.is_job else None
    if extended:
        _extend(extended, limits)
        limits = replace(limits, is_job=False, job_limit=None, first_job_limit="", room=None)
    if isinstance(job, Page) and limits.precedence and spec.settings.priority:
        _reorder(job, limits.precedence)
    # Without the guard, a page still lets the supervisor watch the job.
    if not (files or around or limits.is_job or _caps.limits(spec.settings)):
        return None, [], status
    if spec.here and around and _says_the_same(around[0], limits) and (around[0].has_guard or not files):
        return extended, around, status
    try:
        limits = _pages.inside(around, limits)
        limits = (
            replace(limits, supervisor=link.command())
            if limits.is_job and not spec.reports_itself
            else limits
        )
        page = _own.get((limits, bool(files))) if spec.here and not limits.is_job else None
        page = page or _pages.create(
            limits, files, environ, job if isinstance(job, str) and limits.is_job else ""
        )
    except Unavailable as error:
        return extended, inherited, GuardStatus.of(error) if files else status
    if spec.here:
        _own[limits, bool(files)] = page
        _own_jobs.update({os.getpid(): page} if limits.is_job else {})
    else:
        reserving.mention_if_idle_cannot_work(spec.settings, [page, *around])
    return page if limits.is_job else extended, [page, *around], status


def _extend(page: Page, news: Limits) -> None:
    """Give a running job its limit, its reservation or its cards. Its rules stay, as its processes rely on them."""
    limits = page.limits
    if news.job_limit:
        limits = replace(limits, job_limit=news.job_limit, first_job_limit=news.first_job_limit)
    if news.cards:
        limits = replace(limits, cards=news.cards, names=news.names)
    if news.room:
        limits = replace(limits, room=news.room, about=news.about, precedence=news.precedence)
    with contextlib.suppress(OSError):  # `change` then says what is wrong
        page.restore()
    page.change(limits)


def _reorder(page: Page, precedence: Precedence) -> None:
    """The process has started its job already, and names a priority only now."""
    if page.limits.precedence != precedence:
        with contextlib.suppress(OSError):
            page.change(replace(page.limits, precedence=precedence))


def _limits(
    spec: JobSpec,
    cards: Sequence[Card],
    reservation: Reservation | None,
    around: Sequence[Page],
    environ: Mapping[str, str],
) -> Limits:
    settings = spec.settings
    own = [rule for rule in rules.of(settings) if spec.retains or rule.setting != "pool_retain"]
    job_limit = _caps.bounds(settings).get("job_limit")
    spelled = spell_limit(settings.job_limit)
    if spec.here and any(page.limits.first_job_limit == spelled for page in around):
        job_limit, spelled = None, ""  # it is the job that this process is already in
    # With every card of the machine a job has no neighbour's to take.
    is_placed = cards and cards[0].vendor == NVIDIA and len(cards) < len(_devices.everything())
    reserved = reserving.room(spec, reservation, around)
    is_strict_launch = settings.strict and not (
        spec.here or job_limit or any(p.limits.job_limit for p in around)
    )
    refusing = rules.against_uncapped_programs(own) if is_strict_launch else []
    return Limits(
        rules=(*_temporary(spec, around), *own, *_still_standing(spec, own, around), *refusing),
        strict=settings.strict,
        about=About(spec.label, spec.program[:LONGEST_NAME], reservation.path if reservation else ""),
        is_job=bool(
            not spec.here
            or job_limit
            or cards
            or reserved
            or supervising.new_ram_limit(settings, around)
            or supervising.has_new_time_limit(spec, around)
        ),
        job_limit=job_limit,
        cards=tuple(card.uuid for card in cards) if is_placed else (),
        names=environ[CUDA] if is_placed else "",
        room=reserved,
        precedence=Precedence(
            reservation.priority if reservation else settings.priority,
            os.path.dirname(reservation.path)
            if reservation
            else Ledger(settings.state_dir, environ).folder.path,
        ),
        first_rules=rules.checksum(own) + ("+" if spec.temporary_limit else ""),
        first_job_limit=spelled,
    )


def _temporary(spec: JobSpec, around: Sequence[Page]) -> list[Rule]:
    """A test's cap holds for all that the test starts, whatever their settings."""
    found = [rule for page in around[:1] for rule in page.limits.rules if rule.setting == "temporary_limit"]
    found += [rules.temporary(spec.temporary_limit)] if spec.temporary_limit else []
    return sorted(found, key=lambda rule: read_limit(rule.value).entries[0][1].of(0))[:1]


def _still_standing(spec: JobSpec, own: Sequence[Rule], around: Sequence[Page]) -> list[Rule]:
    """Settings that have been lost on the way here lift no cap."""
    environ = spec.environ
    if not around or (_env.INHERITED in environ and Limits(tuple(own)).bounds(programs(spec.settings))):
        return []
    lost = (r for r in around[0].limits.rules if r.setting in BOUNDS or _env.INHERITED not in environ)
    return [rule for rule in lost if rule.setting != "temporary_limit"]


def _says_the_same(page: Page, limits: Limits) -> bool:
    is_new = limits.is_job or limits.first_rules.endswith("+") or limits.strict != page.limits.strict
    is_new = is_new or limits.cards not in ((), page.limits.cards)
    return not is_new and page.limits.first_rules.rstrip("+") == limits.first_rules


def _guard(
    spec: JobSpec, limits: Limits, environ: Mapping[str, str], *, wanted: bool
) -> tuple[_files.Files | None, GuardStatus]:
    settings = spec.settings
    if settings.guard == "off":
        return None, GuardStatus(False, f"it is switched off by {describe(settings, 'guard')}")
    has_rule = any(
        rule.value == MISTAKE or (rule.setting in _GUARDED and rule.value not in ("", "keep"))
        for rule in limits.rules
    )
    has_work = limits.job_limit or limits.cards or has_rule or settings.priority
    if not (has_work or wanted or spec.always_guarded or settings.guard == "on"):
        return None, GuardStatus(False, "no cap is set")
    try:
        return _files.files(environ), GuardStatus(True)
    except Unavailable as error:
        return None, GuardStatus.of(error)
