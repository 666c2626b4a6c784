"""Layers, optimizers and schedules, all written as graphs. Importing this package registers every layer."""

from gradwire_engine.nn import dense

__all__ = ["dense"]
