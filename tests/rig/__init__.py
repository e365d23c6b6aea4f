"""Simulated NVIDIA cards for tests and benchmarks. See README.md."""

from rig.board import MIB, Card
from rig.machine import Event, Machine

__all__ = ["MIB", "Card", "Event", "Machine"]
