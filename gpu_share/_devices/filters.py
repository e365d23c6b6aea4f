"""Choosing cards by vendor, name, compute capability, or what a framework was built for."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_share._devices.card import AMD, NVIDIA, Card
from gpu_share._errors import SettingsError
from gpu_share._log import log

# Each prints a line of architectures, or a vendor if the build does not name them. They run in another
# process, so that this one loads no framework.
_TORCH = """
import torch
print("\\n", getattr(torch._C, "_cuda_getArchFlags", str)() or "")
"""
_TENSORFLOW = """
import importlib.util, runpy
spec = importlib.util.find_spec("tensorflow") or __import__("tensorflow")
build = runpy.run_path(spec.submodule_search_locations[0] + "/python/platform/build_info.py")["build_info"]
vendor = "nvidia" if build.get("is_cuda_build") else "amd" if build.get("is_rocm_build") else ""
print("\\n", *build.get("cuda_compute_capabilities") or [vendor])
"""
_BUILDS = {"torch": _TORCH, "tensorflow": _TENSORFLOW}
FRAMEWORKS = tuple(_BUILDS)
_CUDA_TARGET = re.compile(r"(sm|compute)_([0-9]{1,2})([0-9])([af]?)")


@dataclass(frozen=True)
class Filter:
    """Conditions on a card. The default admits every card."""

    vendor: str | None = None
    #: Part of the card's name, in any case.
    name: str | None = None
    capability: tuple[int, int] | None = None
    #: A framework's name, and the architectures that it was built for.
    build: tuple[str, tuple[str, ...]] | None = None

    def objection(self, card: Card) -> str | None:
        """Why the card does not pass, or None if it does."""
        if self.vendor and card.vendor != self.vendor:
            return f"its vendor is not {self.vendor}"
        if self.name and self.name.casefold() not in card.name.casefold():
            return f"its name does not contain {self.name!r}"
        if self.capability and (card.capability or (0, 0)) < self.capability:
            return "it does not have compute capability {}.{}".format(*self.capability)
        if self.build and not runs_on(card, self.build[1]):
            return f"the installed {self.build[0]} was built for {', '.join(self.build[1]) or 'the CPU only'}"
        return None


def parse_capability(text: str) -> tuple[int, int]:
    """Read `8.6`, `8` or `sm_86`. Raises ValueError."""
    match = re.fullmatch(r"([0-9]|1[0-9])(?:\.([0-9]))?|sm_([0-9]{1,2})([0-9])", text.strip())
    if not match:
        raise ValueError(f"{text[:40]!r} is not a compute capability; write one such as 8.6")
    return int(match[1] or match[3]), int(match[2] or match[4] or 0)


def runs_on(card: Card, architectures: Sequence[str]) -> bool:
    """Whether code built for any of these architectures runs on the card."""
    if card.vendor in architectures:
        return True
    if card.vendor != NVIDIA:
        return any(target.partition(":")[0] == card.architecture for target in architectures)
    targets = filter(None, map(_CUDA_TARGET.fullmatch, architectures))
    return card.capability is not None and any(_covers(target, card.capability) for target in targets)


def _covers(target: re.Match[str], capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its own major version, PTX on all later ones, `a` on one alone."""
    version = int(target[2]), int(target[3])
    if target[4] == "a":
        return capability == version
    portable = target[1] == "compute" and not target[4]
    return capability >= version and (portable or capability[0] == version[0])


def built_for(framework: str) -> tuple[str, ...]:
    """The architectures that the installed framework was built for. For torch this takes seconds."""
    import subprocess

    done = subprocess.run(
        [sys.executable, "-c", _BUILDS[framework]], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SettingsError(
            f"--framework {framework}: {sys.executable} cannot import it ({reason}); "
            "install gpu-share beside it, or use --min-capability"
        )
    targets = tuple(done.stdout.decode(errors="replace").splitlines()[-1].split())
    if targets in ((NVIDIA,), (AMD,)):
        log.warning("this %s does not name its architectures; every %s card passes", framework, targets[0])
    return targets
