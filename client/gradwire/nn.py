"""Layers, with the names and parameter layouts of `torch.nn`. Each infers its input size when it is first called."""

from gradwire_engine.core.layer import Layer
from gradwire_engine.nn.dense import Linear

__all__ = ["Layer", "Linear"]
