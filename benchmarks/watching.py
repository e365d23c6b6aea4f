"""Run a program while sampling what nvidia-smi shows for it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_share import _devices
from gpu_share._sizes import MIB

ALLOCATORS = {
    "native": {},
    "expandable": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "async": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
}


@dataclass(frozen=True)
class Watched:
    peak: int  # MiB
    output: str
    errors: str

    @property
    def answer(self) -> Any:
        """The JSON on the last line that the program printed."""
        return json.loads(self.output.splitlines()[-1])


def shown(pid: int) -> int:
    """MiB that a process holds on the first GPU now."""
    return (_devices.used_by(_devices.visible()[0], pid) or 0) // MIB


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    """Our environment without any setting of gpu-share, plus `variables`."""
    return {**{key: value for key, value in os.environ.items() if "GPU_SHARE_" not in key}, **variables}


def watch(command: Sequence[str], variables: Mapping[str, str]) -> Watched:
    """Run a command to its end, sampling every 5 ms. A failure ends the benchmark with its output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, env=environment(variables), stdout=output, stderr=errors)
        peak = 0
        while process.poll() is None:
            peak = max(peak, shown(process.pid))
            time.sleep(0.005)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{list(command)} with {dict(variables)} failed:\n{errors.read()[-3000:]}")
        return Watched(peak, output.read(), errors.read())
