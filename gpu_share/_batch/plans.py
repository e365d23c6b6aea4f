"""The settings of each job, and larger ones for a job that hit its cap."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from gpu_share import _caps, _settings
from gpu_share._batch.joblist import OPTIONS, ListedJob
from gpu_share._settings import Given, Settings, auto, values
from gpu_share._sizes import MIB, Amount, Limit

_RERUN = "the rerun of --retry-oom"
_AFTER_FAULT = "the rerun after a fault under MPS"


@dataclass(frozen=True, eq=False)
class JobPlan:
    """Jobs that ask for the same share one plan, so that executors work out its needs once."""

    settings: Settings
    #: Whether the batch or the line gave the memory, rather than the surroundings.
    explicit: bool = False

    @property
    def capped(self) -> bool:
        """Whether any limit bounds the job."""
        return bool(_caps.limits(self.settings))

    @property
    def memory(self) -> str | None:
        """What is reserved for the job, as it would be written."""
        limits = _caps.limits(self.settings)
        limit = limits.get("job_limit") or next(iter(limits.values()), None)
        return str(limit) if limit else None

    def with_flag(self, field: str, text: str, source: str) -> "JobPlan":
        """The same plan with one setting changed."""
        return JobPlan(_settings.with_flag(self.settings, field, Given(text, source)), self.explicit)

    def without_mps(self) -> "JobPlan":
        """The same plan with time slices."""
        return self.with_flag("mps", "false", _AFTER_FAULT)

    @property
    def avoids_mps(self) -> bool:
        """Whether it comes from `without_mps`."""
        return _settings.source(self.settings, "mps") == _AFTER_FAULT

    @property
    def figures(self) -> list[tuple[int, str, str]]:
        """Every value that `auto` may have given, those for the job's steps included."""
        fields = (*auto.FIELDS, "memory_request")
        return [each[:3] for field in fields for each in _settings.candidates(self.settings, field)]


@dataclass(frozen=True)
class Ceiling:
    """The most that a job could be given, and the size of the card that has it."""

    size: int
    total: int


class Planner:
    """Reads the settings once for each kind of job."""

    def __init__(self, memory: str | None, env_file: str | None, sharing: dict[str, Given]) -> None:
        self._memory, self._env_file, self._sharing = memory, env_file, sharing
        self._plans: dict[object, JobPlan] = {}
        #: The job that was planned last, and its plan. It is forgotten when the history changes.
        self._learned: tuple[ListedJob, JobPlan] | None = None
        #: Puts figures for a command in the place of `auto`. None where jobs run on machines whose histories we lack.
        self.learn: Callable[[Settings, str], Settings] | None = None
        #: The batch's own settings.
        self.settings = self._load(ListedJob(0, "", ""), {}).settings

    def written(self, job: ListedJob) -> JobPlan:
        """The plan that a job shares with all of its kind, in which `auto` has no figure yet. Raises SettingsError."""
        # Every line may have another label, which does not change what its job needs.
        kind = job.memory, job.program, job.variables, _without_label(job.options)
        if kind not in self._plans:
            self._plans[kind] = self._load(job, {})
        return self._plans[kind]

    def plan(self, job: ListedJob) -> JobPlan:
        """The job's first plan, by all that has been learned so far. Raises SettingsError."""
        if not (self._learned and self._learned[0] is job):
            self._learned = job, self._with_figures(job, self.written(job))
        return self._learned[1]

    def note_ending(self) -> None:
        """The history has one more run."""
        self._learned = None

    def enlarged(self, job: ListedJob, plan: JobPlan, ceiling: Ceiling) -> JobPlan | None:
        """Twice every limit, up to the ceiling; None if none can grow. Any of them may be the one it hit."""
        flags, grown = {}, False
        for field, limit in _caps.limits(plan.settings).items():
            text = _twice(field, limit, ceiling)
            grown = grown or text is not None
            flags[field] = Given(text or _spelt(field, limit), _RERUN)
        # The doubled limit is a flag, and a flag wins over any override. So the overrides become flags too.
        for field in _caps.FIELDS:
            written = _overrides(self.written(job).settings, field)
            for program, now in _overrides(plan.settings, field).items():
                text = _larger_override(field, written.get(program, now), now, ceiling)
                flags[f"{field}__{program}"] = Given(text, _RERUN)
        larger_plan = self._with_figures(job, self._load(job, flags))
        larger_plan = larger_plan.without_mps() if plan.avoids_mps else larger_plan
        steps = [[_overrides(each.settings, field) for field in _caps.FIELDS] for each in (plan, larger_plan)]
        return larger_plan if grown or steps[0] != steps[1] else None

    def _with_figures(self, job: ListedJob, plan: JobPlan) -> JobPlan:
        if label := dict(job.options).get("label"):
            plan = plan.with_flag("label", label, "--label")
        is_auto = any(_settings.autos(plan.settings))
        return (
            JobPlan(self.learn(plan.settings, job.command), plan.explicit) if self.learn and is_auto else plan
        )

    def _load(self, job: ListedJob, flags: dict[str, Given]) -> JobPlan:
        memory = job.memory or self._memory
        if memory:
            flags = {"job_limit": Given(memory, "--memory"), **flags}
        environ = {**os.environ, **dict(job.variables)}
        common = {
            field: value
            for field, value in self._sharing.items()
            if _settings.variable(field) not in dict(job.variables)
        }
        own = {field: Given(text, OPTIONS[field]) for field, text in _without_label(job.options)}
        settings = _settings.load(
            program=job.program, flags=flags | common | own, environ=environ, env_file=self._env_file
        )
        return JobPlan(settings, explicit=bool(flags))


def _without_label(options: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    return tuple(option for option in options if option[0] != "label")


def _overrides(settings: Settings, field: str) -> dict[str, str]:
    """The text of each program's override, unless a value for all programs outranks it."""
    return {
        program: text for _, program, text, _ in reversed(_settings.reachable(settings, field)) if program
    }


def _larger_override(field: str, written: str, now: str, ceiling: Ceiling) -> str:
    """`auto` raises itself after a refusal. A mistake stays, for that program to report."""
    if auto.is_auto(written):
        return written
    try:
        is_ratio = field == "memory_fraction"
        limit = Limit.everywhere(Amount(ratio=values.fraction(now))) if is_ratio else auto.limit(now)
    except ValueError:
        return now
    return _twice(field, limit, ceiling) or now


def _twice(field: str, limit: Limit, ceiling: Ceiling) -> str | None:
    """The doubled limit as it would be written, or None if it cannot grow."""
    larger = Limit(tuple((key, doubled(amount, ceiling)) for key, amount in limit.entries))
    return _spelt(field, larger) if larger.entries != limit.entries else None


def _spelt(field: str, limit: Limit) -> str:
    return str(limit.entries[0][1].ratio if field == "memory_fraction" else limit)


def doubled(amount: Amount, ceiling: Ceiling) -> Amount:
    """Twice the amount, or as much of that as the ceiling allows. Never less than it was."""
    if amount.bytes is not None:
        return Amount(bytes=max(amount.bytes, min(2 * amount.bytes, ceiling.size // MIB * MIB)))
    ratio, most = amount.ratio or 0, 100 * ceiling.size // max(ceiling.total, 1) / 100
    return Amount(ratio=max(ratio, min(2 * ratio, most)))
