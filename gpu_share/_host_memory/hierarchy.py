"""Where this process stands in the cgroup hierarchy, and the RAM limit that it already has there."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# Our own cgroups start with this, which tells their limits from the container's.
OUR_PREFIX = "gpu-share-"
_SELF = Path("/proc/self")
_V1_UNLIMITED = 1 << 62  # v1 spells "no limit" as the largest page-aligned number


@dataclass(frozen=True)
class Place:
    """A cgroup's folder, and the highest folder above it that this process can see."""

    folder: Path
    mount: Path

    def upwards(self) -> Iterator[Path]:
        """The folder and each visible ancestor."""
        return (each for each in (self.folder, *self.folder.parents) if each.is_relative_to(self.mount))


def container_limit(process: Path = _SELF) -> int | None:
    """The lowest RAM limit that a container, a scheduler or systemd has put on this process, if any."""
    limits: list[int] = []
    if unified := locate(process, version=2):
        theirs = (folder for folder in unified.upwards() if not folder.name.startswith(OUR_PREFIX))
        limits += [int(text) for folder in theirs if (text := read(folder / "memory.max")).isdigit()]
    if legacy := locate(process, version=1):
        # This figure includes ancestors that are hidden from a container.
        stat = read(legacy.folder / "memory.stat")
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", stat, re.MULTILINE))
    return min((limit for limit in limits if limit < _V1_UNLIMITED), default=None)


def locate(process: Path = _SELF, *, version: int) -> Place | None:
    """The process's cgroup in the unified hierarchy (2), or in v1's memory hierarchy (1)."""
    path = _membership(read(process / "cgroup"), version)
    if path is None or ".." in path.parts:  # outside our cgroup namespace
        return None
    # A later mount hides an earlier one at the same point.
    for root, point in reversed(list(_mounts(read(process / "mountinfo"), version))):
        if path.is_relative_to(root):
            return Place(point / path.relative_to(root), point)
    return None


def read(file: Path) -> str:
    """A kernel file's text, or "" where it is missing or denied."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except (OSError, ValueError):
        return ""


def _membership(text: str, version: int) -> PurePosixPath | None:
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", text, re.MULTILINE):
        if ("" if version == 2 else "memory") in controllers.split(","):
            return PurePosixPath(path)
    return None


def _mounts(mountinfo: str, version: int) -> Iterator[tuple[str, Path]]:
    line = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, point, kind, options in re.findall(line, mountinfo, re.MULTILINE):
        if kind == "cgroup2" if version == 2 else "memory" in options.split(","):
            yield _unescaped(root), Path(_unescaped(point))


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), text)
