"""Recommended caps as settings: written into a `.env` file, or tried in a second run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpu_share import _process, _settings
from gpu_share._profiling import advice, recording
from gpu_share._profiling.record import Record
from gpu_share._settings import env_edit

_LIMIT = _settings.variable("memory_limit")
_GROWTH = _settings.variable("allow_growth")


def variables(record: Record) -> dict[str, str]:
    """The settings for each recommended cap, per program. Programs without a name get the plain settings."""
    processes = record.programs()
    settings: dict[str, str] = {}
    # Names that differ only in signs share a key, and the last and largest cap holds.
    for program in sorted(advice.programs(record), key=lambda each: each.recommended_cap_mib or 0):
        if program.recommended_cap_mib:
            own = processes[program.name]
            suffix = f"__{_process.override_key(program.name)}" if own[0].named else ""
            settings[_LIMIT + suffix] = f"{program.recommended_cap_mib}MiB"
            if advice.needs_one_region(own):
                settings[_GROWTH + suffix] = "false"
    return settings


def write(
    found: Mapping[str, str], path: Path, environ: Mapping[str, str], *, keep_larger: bool
) -> list[str]:
    """Set the per-program ones of these `variables` in the file, and say what was done."""
    # A plain setting would cap every other program that reads the file.
    settings = {key: value for key, value in found.items() if "__" in key}
    told = env_edit.write(path, settings, environ, keep_larger=keep_larger)
    if cap := found.get(_LIMIT):
        told.append(f"Left out a program without a name, such as `python -c`: it needs {_LIMIT}={cap}")
    return told or [f"No program has a recommended cap, so {path} was left as it is."]


def verify(record: Record, plan: recording.Plan, environ: Mapping[str, str]) -> list[str]:
    """Run the command again as `gpu-share run` would, under the recommended caps. Returns what failed."""
    again = recording.record(replace(plan, tensors=False), None, {**environ, **variables(record)})
    caps = {program.name: program.recommended_cap_mib for program in advice.programs(record)}
    failures = [f"the command ended with status {again.exit_status}"] if again.exit_status else []
    if again.interrupted_by:
        failures.append("the second run was interrupted")
    for program in advice.programs(again):
        cap, peak = caps.get(program.name), program.gpu_peak_mib
        if cap and peak and peak > cap:
            failures.append(f"{program.name} reached {peak:,} MiB, above its cap of {cap:,} MiB")
    return failures
