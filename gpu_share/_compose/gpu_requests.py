"""The GPUs that a service asks for itself, in each of Compose's ways."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpu_share._compose.document import at, environment, items, scalar

_CDI = "nvidia.com/gpu="


def read(body: dict[str, Any], values: Mapping[str, str]) -> list[tuple[str, ...] | None]:
    """For each request, the indices or UUIDs that it names; None stands for all."""
    return [_chosen_gpus(request, values) for request in _requests(body, values)]


def _requests(body: dict[str, Any], values: Mapping[str, str]) -> Iterator[object]:
    for request in items(at(body, "deploy", "resources", "reservations", "devices")):
        if at(request, "driver") == "nvidia" or "gpu" in items(at(request, "capabilities")):
            yield request
    yield from [{}] if body.get("gpus") == "all" else items(body.get("gpus"))
    for device in items(body.get("devices")):
        if (name := scalar(at(device, "source") or device, values)).startswith(_CDI):
            yield {"device_ids": [name]}
    if body.get("runtime") == "nvidia":
        yield {"device_ids": [environment(body, values).get("NVIDIA_VISIBLE_DEVICES")]}


def _chosen_gpus(request: object, values: Mapping[str, str]) -> tuple[str, ...] | None:
    texts = (scalar(each, values) for each in items(at(request, "device_ids")))
    named = tuple(gpu.strip().removeprefix(_CDI) for text in texts for gpu in text.split(",") if gpu.strip())
    if named:
        return None if "all" in named else named
    count = scalar(at(request, "count"), values)
    return tuple(map(str, range(int(count)))) if re.fullmatch("[0-9]{1,2}", count) else None
