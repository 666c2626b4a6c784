"""The public vocabulary. Importing this package registers every op."""

from gradwire_engine.ops import (
    activations,
    arithmetic,
    convolution,
    einsum,
    indexing,
    linalg,
    logic,
    losses,
    matrices,
    networks,
    padding,
    random,
    reductions,
    shapes,
    sorting,
    transcendental,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "einsum",
    "indexing",
    "linalg",
    "logic",
    "losses",
    "matrices",
    "networks",
    "padding",
    "random",
    "reductions",
    "shapes",
    "sorting",
    "transcendental",
]
