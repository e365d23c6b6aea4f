"""What one container needs in order to run under given settings, whichever tool starts it."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_share import _devices, _settings
from gpu_share._compose import own_limits
from gpu_share._compose.project import Service
from gpu_share._errors import SettingsError
from gpu_share._process import override_key
from gpu_share._settings import Settings
from gpu_share._settings.variables import unwrap
from gpu_share._sizes import MIB, spell

# One name for every project and `docker run`, since they all share the machine's cards.
LEDGER_VOLUME = "gpu-share-ledger"
LEDGER_TARGET = "/var/lib/gpu-share"
# A plain volume would belong to root. The ledger is locks, and needs no disk.
LEDGER_OPTIONS = {"type": "tmpfs", "device": "tmpfs", "o": "mode=1777"}
AMD_DEVICES = ("/dev/kfd", "/dev/dri")
#: Variables alone cap nothing, and what an image does with them cannot be seen from outside.
ENTRY_POINT_NOTE = (
    "the caps hold only if the container starts its command with `gpu-share run --`, "
    "or if gpu-share is installed in each program's own Python"
)

_LEAST_RAM = 6 * MIB  # Docker refuses less
# A container has one ledger, and none of the host's files.
_NOT_BY_PROGRAM = ("state_dir", "env_file")


@dataclass(frozen=True)
class Container:
    """`ledger_folder` is the host's folder to mount at LEDGER_TARGET; None stands for LEDGER_VOLUME."""

    variables: dict[str, str]
    ram: str | None
    ledger_folder: Path | None


def plan(settings: Settings, by_program: Mapping[str, str] | None = None) -> Container:
    """The container for one program's settings. `by_program` is as for `variables`."""
    inside = variables(settings, by_program) | {_settings.variable("state_dir"): LEDGER_TARGET}
    return Container(inside, _ram(settings), settings.state_dir)


def history_concern(settings: Settings) -> str | None:
    """The path is passed on as it is, since it may be meant for a volume of the user's own."""
    if not isinstance(settings.history, Path):
        return None
    return (
        f"{_settings.describe(settings, 'history')} names a file inside the container; unless you mount a volume "
        f"at {settings.history.parent}, that history ends with the container"
    )


def overrides(settings: Settings) -> dict[str, str]:
    """The variables for the other programs that may run in the container.

    There all values have one rank, so an override that is outranked here must stay behind.
    """
    programs = _settings.of_other_programs(settings)
    return {
        _name(field, key): text for key, own in programs.items() for field, text in _overridden(own).items()
    }


def overrides_for(service: Service, common: Settings, services: Collection[str]) -> dict[str, str]:
    """`overrides`, less those that name `services`, and none above a limit that the service sets itself."""
    found, keys = {}, set(map(override_key, services))
    given = {name.upper(): text for name, text in service.variables.items()}
    for key, own in _settings.of_other_programs(_as_program(service, common)).items():
        if key in keys:
            continue
        for field, text in _overridden(own).items():
            name, plain = _name(field, key), _settings.variable(field)
            # Its own value for this program counts before its plain one.
            its_value, repeated = (given[name], own) if name in given else (given.get(plain, ""), common)
            found[name] = own_limits.lower_settings(service.name, {plain: its_value}, own, repeated).get(
                field, text
            )
    return found


def _name(field: str, key: str) -> str:
    return f"{_settings.variable(field)}__{key}"


def _overridden(own: Settings) -> dict[str, str]:
    fields = (field for field in _settings.overridden_fields(own) if field not in _NOT_BY_PROGRAM)
    return {field: _settings.spelling(own, field) for field in fields}


def variables(settings: Settings, by_program: Mapping[str, str] | None = None) -> dict[str, str]:
    """The settings for a process's environment, where quotes and a comment would be taken off a value.

    `by_program` takes the place of the settings' own `overrides`.
    """
    kept = {}
    by_program = overrides(settings) if by_program is None else by_program
    for name, value in {**_settings.as_variables(settings), **by_program}.items():
        spellings = [text for text in (value, f"'{value}'", f'"{value}"') if unwrap(text) == value]
        if not spellings:
            raise SettingsError(
                f"{name}={value[:80]} cannot be put in a variable; take out its quotes or its #"
            )
        kept[name] = spellings[0]
    return kept


def refuse(
    settings: Settings, signs: str, reader: str, fields: Collection[str] = Settings.model_fields
) -> None:
    """Refuse free text that has one of `signs`, a control character, or bytes that are no UTF-8."""
    unfit = re.compile(f"[\\x00-\\x1f\\x7f\\ud800-\\udfff\\ufffe\\uffff{re.escape(signs)}]")
    others = _settings.of_other_programs(settings).values()
    carried = [(settings, field) for field in fields if field != "env_file"]
    carried += [(own, field) for own in others for field in _overridden(own) if field in fields]
    for each, field in carried:
        if found := unfit.search(_settings.spelling(each, field)):
            raise SettingsError(
                f"{_settings.describe(each, field)} has {found[0]!r} in it, which {reader} cannot carry; "
                f"choose another {'folder' if field == 'state_dir' else 'value'}"
            )


def settings_for(service: Service, common: Settings) -> Settings:
    """The settings that the override gives a service: the operator's, except where its own limits are lower."""
    settings = _as_program(service, common)
    lower = own_limits.lower_settings(service.name, service.variables, settings, common)
    flags = {field: _settings.Given(text, f"the service {service.name}") for field, text in lower.items()}
    return _as_program(service, common, flags) if flags else settings


def _as_program(
    service: Service, common: Settings, flags: Mapping[str, _settings.Given] | None = None
) -> Settings:
    environ = {**os.environ, **_settings.for_children(common)}  # the file is read once, for it may be a pipe
    return _settings.load(program=service.name, flags=flags, environ=environ)


def in_force(service: Service, settings: Settings, by_program: Mapping[str, str]) -> Settings:
    """What a service will run under: the override's variables, on top of its own."""
    environ = service.variables | plan(settings, by_program).variables
    try:
        return _settings.load(program="", environ=environ, env_file=os.devnull)
    except SettingsError as error:
        raise type(error)(f"in the `environment` or `env_file` of {service.name}: {error}") from None


def local_vendor() -> str:
    """AMD on a machine that has only AMD's cards, else NVIDIA: the containers may be meant for another."""
    only_amd = {card.vendor for card in _devices.everything()} == {_devices.AMD}
    return _devices.AMD if only_amd else _devices.NVIDIA


def _ram(settings: Settings) -> str | None:
    """The limit as Docker spells sizes: `8g`, `512m`, `1000000001b`."""
    size = settings.host_memory_limit
    if size is not None and size < _LEAST_RAM:
        raise SettingsError(
            f"{_settings.describe(settings, 'host_memory_limit')} is less than a container can start in; "
            f"write {spell(_LEAST_RAM)} or more"
        )
    return None if size is None else spell(size).lower().removesuffix("ib")
