"""The Compose override for services and their settings."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gpu_share import _caps, _devices, _settings
from gpu_share._compose import container, own_limits, yaml_text
from gpu_share._compose.container import AMD_DEVICES, LEDGER_OPTIONS, LEDGER_TARGET, LEDGER_VOLUME
from gpu_share._compose.project import Service
from gpu_share._process import override_key
from gpu_share._settings import Settings

_HEADER = "# Written by `gpu-share compose`. Change the settings and run it again, rather than edit this.\n"


def render(
    services: Mapping[Service, Settings], vendor: str, by_program: Mapping[Service, Mapping[str, str]]
) -> str:
    """The override's text. `by_program` has the variables for the programs inside each service."""
    entries = {
        service.name: _entry(service, settings, vendor, by_program[service])
        for service, settings in services.items()
    }
    document: dict[str, Any] = {"services": entries}
    if any(settings.state_dir is None for settings in services.values()):
        document["volumes"] = {LEDGER_VOLUME: {"name": LEDGER_VOLUME, "driver_opts": LEDGER_OPTIONS}}
    return _HEADER + yaml_text.dump(document)


def is_ours(text: str) -> bool:
    """Whether `render` wrote this text."""
    return text.startswith(_HEADER)


def concerns(services: Mapping[Service, Settings], common: Settings) -> Iterator[str]:
    """What would leave a container with less of a limit than its operator may think, given what is in force."""
    keys = {override_key(service.name) for service in services}
    shared = _settings.overridden_programs(common)
    for service, settings in services.items():
        if not _caps.limits(settings):
            yield (
                f"{service.name} gets the GPU without a cap; set {_settings.variable('memory_limit')}, "
                "or name only the services that use the GPU"
            )
        if own := _other_endings(settings, {*keys, *shared}):
            yield (
                f"{service.name} has settings of its own that end in {own}; "
                "they apply in its container, but --card does not count them"
            )
    if concern := container.history_concern(common):
        yield concern
    for key in shared:
        if key not in keys and (near := difflib.get_close_matches(key[:255], keys, n=1, cutoff=0.85)):
            yield f"settings that end in __{key} are for a program of that name; for the service, write __{near[0]}"


def _other_endings(settings: Settings, keys: Collection[str]) -> str:
    return ", ".join(f"__{key}" for key in _settings.overridden_programs(settings) if key not in keys)


def _entry(
    service: Service, settings: Settings, vendor: str, by_program: Mapping[str, str]
) -> dict[str, Any]:
    planned = container.plan(settings, by_program)
    entry: dict[str, Any] = {"environment": planned.variables}
    for key in _ram_keys(service, settings.host_memory_limit):
        _put(entry, key, planned.ram)
    if vendor == _devices.AMD:
        entry["devices"] = [f"{device}:{device}" for device in AMD_DEVICES]
    elif not service.reserves_gpus:  # ours would be added to its own, and give it every GPU
        every_gpu = [{"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}]
        long_key = ("deploy", "resources", "reservations", "devices")
        _put(entry, long_key if service.may_have("reservations") else ("gpus",), every_gpu)
    return entry | {"volumes": [_ledger_mount(planned)]}


def _ram_keys(service: Service, limit: int | None) -> list[own_limits.Key]:
    """The keys that must be set to `limit`. A service whose own limit is lower keeps it."""
    if limit is None or _has_less_ram(service, limit):
        return []
    short_key, long_key = own_limits.RAM_LIMITS
    reservations = own_limits.sizes(service.name, service.ram, own_limits.RAM_RESERVATIONS)
    return [
        short_key,
        ("memswap_limit",),  # it counts RAM and swap together
        *([long_key] if service.may_have("limits") else []),  # Compose refuses two keys that differ
        *(key for key, size in reservations.items() if size > limit),  # Docker refuses one above the limit
    ]


def _has_less_ram(service: Service, limit: int) -> bool:
    own = own_limits.sizes(service.name, service.ram, own_limits.RAM_LIMITS)
    return any(size < limit for size in own.values())


def _put(entry: dict[str, Any], key: own_limits.Key, value: object) -> None:
    for word in key[:-1]:
        entry = entry.setdefault(word, {})
    entry[key[-1]] = value


def _ledger_mount(planned: container.Container) -> dict[str, Any]:
    if planned.ledger_folder is None:
        return {"type": "volume", "source": LEDGER_VOLUME, "target": LEDGER_TARGET}
    source = str(planned.ledger_folder)
    return {"type": "bind", "source": source, "target": LEDGER_TARGET, "bind": {"create_host_path": True}}
