"""The wheels, built once for each state of the source, and environments that have no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig import build

ROOT = Path(__file__).parents[2]
TOOL = ROOT / "tools" / "build_wheels.py"


@pytest.fixture(scope="session")
def wheels():
    """By processor."""
    trees = [*(ROOT / "gpu_share").rglob("*.*"), *(ROOT / "adapters/gpu_share_adapters").rglob("*.*")]
    sources = [path for path in sorted(trees) if path.suffix not in (".pyc", ".so")]
    sources += [TOOL, *(ROOT / name for name in ("setup.py", "pyproject.toml", "MANIFEST.in"))]
    environ = {**os.environ, "CC": "/absent/cc"}
    folder = build.cached(
        "wheels", sources, lambda into: subprocess.run([sys.executable, TOOL, into], env=environ, check=True)
    )
    return {path.stem.partition("_2_17_")[2]: path for path in folder.glob("*.whl")}
