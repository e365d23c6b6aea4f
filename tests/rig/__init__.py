"""Simulated NVIDIA cards for tests and benchmarks. See README.md."""

import importlib

# Loaded on demand: hundreds of child processes import this package for `rig.cuda` alone.
_HOMES = {
    **dict.fromkeys(("CHECKPOINT_CALLS", "MIB", "Card", "Checkpoints"), "board"),
    **dict.fromkeys(("Event", "Machine"), "machine"),
    "Worker": "worker",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rig' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rig.{_HOMES[name]}"), name)
