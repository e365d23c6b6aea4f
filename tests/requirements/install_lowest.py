"""Installs each of gpu-share's own dependencies at the lowest version that it asks for."""

import importlib.metadata
import subprocess
import sys

from packaging.requirements import Requirement

pins = []
for requirement in map(Requirement, importlib.metadata.requires("gpu-share")):
    if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
        bounds = [each.version for each in requirement.specifier if each.operator == ">="]
        if not bounds:
            sys.exit(f"{requirement} in pyproject.toml has no lower bound to test")
        pins.append(f"{requirement.name}=={bounds[0]}")
print(*pins)
sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *pins]))
