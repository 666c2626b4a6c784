"""Layers, optimizers and schedules, all written as graphs. Importing this package registers every layer."""

from gradwire_engine.nn import attention, convolution, dense, normalization, recurrent

__all__ = ["attention", "convolution", "dense", "normalization", "recurrent"]
