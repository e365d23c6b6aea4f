"""The settings as the rules of a control page, by which each program of a job finds its own cap. Pure."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpu_share import _settings
from gpu_share._output import first_few
from gpu_share._page.limits import MISTAKE, Bound, Limits, Rule, spell_amount, spell_limit
from gpu_share._settings import Settings, auto, values
from gpu_share._sizes import parse_size

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "memory_limit": lambda text: spell_limit(auto.limit(text)),
    "memory_fraction": lambda text: f"*:x{values.fraction(text)!r}",
    "job_limit": lambda text: spell_limit(auto.limit(text)),
    "memory_request": lambda text: spell_limit(values.request(text)),
    "overhead": lambda text: "" if (size := values.overhead(text)) is None else str(size),
    "unified_memory": lambda text: "1" if values.boolean(text) else "",
    "lean_context": lambda text: "1" if values.boolean(text) else "",
    "nvml_view": lambda text: "1" if values.nvml_view(text) == "card" else "",
    "idle": values.idle,
    "idle_after": lambda text: str(round(values.idle_after(text) * 1000)),
    "release_after": lambda text: str(round((values.release_after(text) or 0) * 1000)),
    "host_memory_limit": lambda text: str(parse_size(text)),
    "pool_retain": lambda text: spell_amount(values.retention(text)),
    **dict.fromkeys(("strict", "allow_growth", "require_gpu"), lambda text: str(int(values.boolean(text)))),
    "guard": values.guard,
    "log_level": values.log_level,
    "history": lambda text: "off" if values.history(text) == "off" else "",
}


def of(settings: Settings) -> Iterator[Rule]:
    """Every value that some program of the job may get. Other settings are there only if an override is a mistake."""
    for field in Settings.model_fields:
        found = [_rule(field, *candidate) for candidate in _settings.candidates(settings, field)]
        if field in _SPELLINGS or any(rule.value == MISTAKE for rule in found):
            yield from found


def _rule(field: str, rank: int, program: str, text: str, source: str) -> Rule:
    try:
        Settings.model_fields[field].metadata[0].func(text)  # the field's own reader
    except ValueError as error:
        return Rule(field, rank, program, MISTAKE, f"{source}: {error}")
    # The job's own limit has its own line. Here it only outranks the overrides.
    is_spelt = field in _SPELLINGS and (program or field != "job_limit")
    return Rule(field, rank, program, _SPELLINGS[field](text) if is_spelt else "", source)


def mistaken_overrides(settings: Settings) -> Iterator[str]:
    """The description of each bad override that some program of a job could get."""
    for field in Settings.model_fields:
        found = (_rule(field, *candidate) for candidate in _settings.reachable(settings, field))
        yield from (rule.source for rule in found if rule.program and rule.value == MISTAKE)


def against_uncapped_programs(own: Sequence[Rule]) -> list[Rule]:
    """For STRICT where the only caps are overrides: a program that has none must not start CUDA."""
    limits = Limits(tuple(own))
    if limits.bounds(()) or not (capped := limits.capped_programs):
        return []
    why = (
        "GPU_SHARE_STRICT forbids a program without a cap, and this one has no override. There are overrides for "
        f"{first_few(capped)}. Add one, or set GPU_SHARE_MEMORY_LIMIT for all other programs"
    )
    # Both rank below every setting, and the rules for single programs rank higher.
    return [
        *(Rule("memory_limit", 8, each, "", "") for each in capped),
        Rule("memory_limit", 9, "", MISTAKE, why),
    ]


def temporary(bound: Bound) -> Rule:
    return Rule("temporary_limit", 0, "", spell_limit(bound.limit), bound.source)


def checksum(rules: Iterable[Rule]) -> str:
    """The same for the same values, whatever their sources."""
    return f"{zlib.crc32(repr(sorted(rule[:4] for rule in rules)).encode()):08x}"
