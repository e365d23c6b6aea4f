"""Simulated NVIDIA cards for tests and benchmarks. See README.md."""

from rig.board import CHECKPOINT_CALLS, MIB, Card, Checkpoints
from rig.machine import Event, Machine
from rig.worker import Worker

__all__ = ["CHECKPOINT_CALLS", "MIB", "Card", "Checkpoints", "Event", "Machine", "Worker"]
