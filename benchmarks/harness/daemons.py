"""The daemons of NVIDIA's Multi-Process Service."""

import time

import psutil


def daemons() -> set[int]:
    """The daemons and servers on this machine."""
    listed = psutil.process_iter(["name", "status"])
    alive = (each for each in listed if each.info["status"] != psutil.STATUS_ZOMBIE)
    return {each.pid for each in alive if each.info["name"].startswith("nvidia-cuda-mps")}


def have_ended(earlier: set[int]) -> bool:
    """Whether the daemons that have started since end within 20 s."""
    deadline = time.monotonic() + 20
    while daemons() - earlier and time.monotonic() < deadline:
        time.sleep(0.1)
    return not daemons() - earlier
