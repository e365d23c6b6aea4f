"""The GPUs that a service asks for itself, in each of Compose's ways."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpu_share._compose.document import at, environment, items, scalar

_CDI = "nvidia.com/gpu="


def read(body: dict[str, Any], values: Mapping[str, str]) -> list[tuple[str, ...] | None]:
    """For each request, the indices or UUIDs that it names; None stands for all."""
    return [_chosen_gpus(request, values) for request in _requests(body, values)]


def has_amd_device(body: dict[str, Any], values: Mapping[str, str]) -> bool:
    """Whether it asks for AMD's compute device. /dev/dri alone also serves video."""
    return any(name.partition(":")[0] == "/dev/kfd" for name in _devices(body, values))


def _devices(body: dict[str, Any], values: Mapping[str, str]) -> Iterator[str]:
    return (scalar(at(device, "source") or device, values) for device in items(body.get("devices")))


def _requests(body: dict[str, Any], values: Mapping[str, str]) -> Iterator[object]:
    for request in items(at(body, "deploy", "resources", "reservations", "devices")):
        if at(request, "driver") == "nvidia" or "gpu" in items(at(request, "capabilities")):
            yield request
    yield from [{}] if body.get("gpus") == "all" else items(body.get("gpus"))
    yield from ({"device_ids": [name]} for name in _devices(body, values) if name.startswith(_CDI))
    if body.get("runtime") == "nvidia":
        yield {"device_ids": [environment(body, values).get("NVIDIA_VISIBLE_DEVICES")]}


def _chosen_gpus(request: object, values: Mapping[str, str]) -> tuple[str, ...] | None:
    texts = (scalar(each, values) for each in items(at(request, "device_ids")))
    named = tuple(gpu.strip().removeprefix(_CDI) for text in texts for gpu in text.split(",") if gpu.strip())
    if named:
        return None if "all" in named else named
    count = scalar(at(request, "count"), values)
    return tuple(map(str, range(int(count)))) if re.fullmatch("[0-9]{1,2}", count) else None
