"""Settings for a single container or service: an env file, flags, a unit's drop-in or a workload's patch."""

import difflib
import shlex
from typing import Literal

from gpu_share import _caps, _devices, _settings
from gpu_share._compose import container, kubernetes, systemd
from gpu_share._compose.container import AMD_DEVICES, LEDGER_OPTIONS, LEDGER_TARGET, LEDGER_VOLUME
from gpu_share._log import log
from gpu_share._process import override_key
from gpu_share._settings import Settings

Format = Literal["env", "docker", "apptainer", "systemd", "kubernetes"]

_UNUSABLE_LIMIT = "GPU_SHARE_MEMORY_LIMIT=unknown-because-gpu-share-show-failed"
#: What to print when the settings are refused. `docker run $(...)` and `> FILE` go on with whatever was printed,
#: and nothing would mean no cap. An empty patch needs no entry, since it leaves a workload's caps as they are.
AFTER_AN_ERROR = {
    "docker": "--gpu-share-show-failed",
    "apptainer": "--gpu-share-show-failed",
    "env": _UNUSABLE_LIMIT,
    "systemd": f"[Service]\nEnvironment={_UNUSABLE_LIMIT}",
}


def render(settings: Settings, format: Format, program: str = "") -> str:
    """The settings in one of the formats, without a last newline. Flags are quoted for a POSIX shell."""
    if not _caps.limits(settings):
        who = "service" if format == "systemd" else "container"
        but = " for programs without an override" if _settings.overridden_programs(settings) else ""
        log.warning("the %s gets no GPU cap%s; set %s", who, but, _settings.variable("memory_limit"))
    if format == "systemd":
        return systemd.drop_in(settings)
    # Apptainer shows the container the user's own folders, and an env file need not be for a container.
    if format in ("docker", "kubernetes") and (concern := container.history_concern(settings)):
        log.warning("%s", concern)
    if format == "kubernetes":
        return kubernetes.patch(settings, program)
    if format == "env":
        return _env_file(settings)
    flags = _docker if format == "docker" else _apptainer
    return shlex.join(flags(settings, amd=container.local_vendor() == _devices.AMD))


def misspelt_program(settings: Settings, program: str) -> str | None:
    """A warning if `program` looks like a misspelling of one that has settings of its own."""
    known, key = _settings.overridden_programs(settings), override_key(program)
    if key not in known and (near := difflib.get_close_matches(key[:255], known, n=1, cutoff=0.85)):
        return f"no setting ends in __{key}, so the common ones hold; did you mean --program {near[0]}?"
    return None


def _env_file(settings: Settings) -> str:
    container.refuse(settings, "'\\$", "an env file")
    variables = _settings.as_variables(settings) | container.overrides(settings)
    return "\n".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _docker(settings: Settings, *, amd: bool) -> list[str]:
    container.refuse(settings, ":", "docker --volume", ["state_dir"])
    planned = container.plan(settings)
    flags = [f"--device={device}" for device in AMD_DEVICES] if amd else ["--gpus=all"]
    if planned.ram:
        flags += [f"--memory={planned.ram}", f"--memory-swap={planned.ram}"]
    if planned.ledger_folder:
        flags.append(f"--volume={planned.ledger_folder}:{LEDGER_TARGET}")
    else:
        options = ",".join(f"volume-opt={name}={value}" for name, value in LEDGER_OPTIONS.items())
        flags.append(f"--mount=type=volume,source={LEDGER_VOLUME},target={LEDGER_TARGET},{options}")
    return flags + [f"--env={name}={value}" for name, value in planned.variables.items()]


def _apptainer(settings: Settings, *, amd: bool) -> list[str]:
    """No --memory, which fails where cgroups are not delegated: the job's supervisor holds the limit instead."""
    container.refuse(settings, ':,\\"', "apptainer --bind", ["state_dir"])
    # Apptainer evaluates a variable's value as a shell would.
    container.refuse(settings, '$`\\"', "apptainer --env", sorted(set(Settings.model_fields) - {"state_dir"}))
    variables = container.variables(settings)
    flags = ["--rocm" if amd else "--nv"]
    if settings.state_dir:  # otherwise the container sees the host's own ledger, as it sees /tmp
        flags.append(f"--bind={settings.state_dir}:{LEDGER_TARGET}")
        variables[_settings.variable("state_dir")] = LEDGER_TARGET
    return flags + [f"--env={_csv_field(f'{name}={value}')}" for name, value in variables.items()]


def _csv_field(pair: str) -> str:
    """Apptainer reads --env as a row of comma-separated pairs."""
    return f'"{pair}"' if "," in pair else pair
