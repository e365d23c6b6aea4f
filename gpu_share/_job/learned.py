"""Puts a cap in the place of each `auto`, and a request beside it, so that nothing later has to know of `auto`."""

from collections.abc import Mapping

from gpu_share import _caps, _history, _settings
from gpu_share._errors import SettingsError
from gpu_share._history import learning, queries
from gpu_share._history.learning import Learned, NextJob
from gpu_share._history.record import storable
from gpu_share._history.runs import Steps
from gpu_share._job.room import MostRoom
from gpu_share._job.spec import JobSpec
from gpu_share._log import log
from gpu_share._settings import Given, Settings, auto, values
from gpu_share._sizes import LEARNED, MIB, spell

FIRST_RUN = "this is its first run, so it gets"
_LEAST_FIRST_RUN = 2048 * MIB
# The parts of a first run's room that are its cap and its request, where it can be run again. Nine then fit at once.
_SHARED_CAP, _SHARED_REQUEST = 1 / 2, 1 / 16


def resolved(spec: JobSpec, room: MostRoom | None, *, is_rerun_if_refused: bool = False) -> Settings:
    """The job's settings with figures. Without `room`, a program that has no history keeps the ceiling of `auto`."""
    settings, autos = spec.settings, list(_settings.autos(spec.settings))
    known = _runs(spec, {program for program, _ in autos}, autos[0][1])
    job = NextJob(spec.parsed_command.digest, room.size if room else 0, is_rerun_if_refused)

    def figures(field: str, program: str, written: Given) -> tuple[Given, Given | None]:
        ceiling = auto.parse(written.text).ceiling
        most = ceiling.of(room.total) if room else ceiling.bytes
        asked = _written_request(settings, program, room)
        if found := _learn(known.get(program), field, job):
            size = max(_caps.for_need(settings, found.size), asked or 0)
            request = found.request and _caps.for_need(settings, found.request)
            found = _within(Learned(size, found.reason, request), most, room)
        elif room and most:
            shares = is_rerun_if_refused and settings.allow_growth and not asked
            found = _first(settings, most, room, own=not program, shares=shares)
        else:
            found = Learned(0, f"{FIRST_RUN} {'the ceiling' if most else 'up to the whole card'}")
        where = f"{written.source.partition(LEARNED)[0]}{LEARNED}"
        cap = Given(spell(found.size) if found.size else written.text, where + found.reason)
        has_request = (
            asked is None and 0 < found.request < found.size and _may_borrow(settings, field, program)
        )
        return cap, Given(
            spell(found.request), f"{where}its request, which is what it usually needs"
        ) if has_request else None

    return _settings.with_figures(settings, figures)


def sources(settings: Settings) -> list[str]:
    """For each of the job's own limits that was `auto`: its figure, where that came from, and the request."""
    found = [bound.source for bound in _caps.bounds(settings).values() if LEARNED in bound.source]
    if found and (request := describe_request(settings)):
        found[-1] += f"; {request}"
    return found


def describe_request(settings: Settings) -> str | None:
    """The words for the job's request, if `auto` has chosen one."""
    if settings.memory_request and LEARNED in _settings.source(settings, "memory_request"):
        return f"its request is {settings.memory_request}"
    return None


def _learn(steps: Steps | None, field: str, job: NextJob) -> Learned | None:
    """None unless something is known of every step. A step that may be one of several programs gets the most."""
    if not (steps and steps.runs):
        return None
    figures = []
    for candidates in steps.runs:
        each = (
            learning.learn(runs.job if field == "job_limit" else runs.process, job) for runs in candidates
        )
        if not (largest := max(filter(None, each), default=None)):
            return None
        figures.append(largest)
    return learning.together(figures, at_once=steps.at_once and field == "job_limit")


def _may_borrow(settings: Settings, field: str, program: str) -> bool:
    """Whether an `auto` is the limit that is reserved, for a program that does not take all of it at the start."""
    is_in_force = bool(program) or isinstance(getattr(settings, field), auto.Auto)
    is_reserved = not program if field == "job_limit" else not settings.job_limit
    return is_in_force and is_reserved and settings.allow_growth


def _written_request(settings: Settings, program: str, room: MostRoom | None) -> int | None:
    """The bytes of a request that the user has given, which `auto` keeps; 0 if they are not known yet."""
    keys = ["", *([program] if program else _settings.programs(settings))]
    for _, key, text, source in _settings.candidates(settings, "memory_request"):
        if key in keys and LEARNED not in source:
            amounts = [amount for _, amount in values.request(text).entries]
            return -(-max(amount.of(room.total if room else 0) for amount in amounts) // MIB) * MIB
    return None


def _runs(spec: JobSpec, programs: set[str], source: str) -> Mapping[str, Steps]:
    path = _history.location(spec.settings.history)
    if path is None:
        raise SettingsError(
            f"{source} learns from the history, which {_settings.describe(spec.settings, 'history')} switches off; "
            "write a size, or leave the history on"
        )
    try:
        return queries.for_job(path, spec.parsed_command, programs, storable(spec.settings.label or ""))
    except _history.HistoryError as error:
        log.warning("auto cannot learn a cap from earlier runs: %s", error)
        return {}


def _within(learned: Learned, ceiling: int | None, room: MostRoom | None) -> Learned:
    bounds = [(ceiling, "the ceiling")] if ceiling else []
    bounds += [(max(room.size // MIB, 1) * MIB, "what a card can give")] if room else []
    size, bound = min(reversed(bounds), key=lambda each: each[0], default=(learned.size, ""))
    if size >= learned.size:
        return learned
    return learned._replace(size=size, reason=f"{learned.reason}, but lowered to {bound}")


def _first(settings: Settings, ceiling: int, room: MostRoom, *, own: bool, shares: bool) -> Learned:
    """It is better to wait for half of a card than to start in a corner of it."""
    is_corner = room.now < max(room.size // 8, _LEAST_FIRST_RUN)
    size = max(room.now, room.size // 2 if is_corner else 0, MIB) // MIB * MIB
    fixed = (b.limit for b in _caps.bounds(settings).values() if own and not isinstance(b.limit, auto.Auto))
    ceiling = min([ceiling, *(max(amount.of(room.total) for _, amount in each.entries) for each in fixed)])
    request, part = 0, "the most room"
    if shares and size * _SHARED_CAP >= _LEAST_FIRST_RUN:
        size, request = (int(size * each) // MIB * MIB for each in (_SHARED_CAP, _SHARED_REQUEST))
        part = "half the room"
    if ceiling < size:
        return Learned(ceiling, f"{FIRST_RUN} the ceiling", request)
    return Learned(size, f"{FIRST_RUN} {part} that a card has", request)
