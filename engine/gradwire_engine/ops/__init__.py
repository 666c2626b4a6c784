"""The public vocabulary. Importing this package registers every op."""

from gradwire_engine.ops import (
    activations,
    arithmetic,
    indexing,
    linalg,
    logic,
    losses,
    networks,
    reductions,
    shapes,
    transcendental,
)

__all__ = [
    "activations",
    "arithmetic",
    "indexing",
    "linalg",
    "logic",
    "losses",
    "networks",
    "reductions",
    "shapes",
    "transcendental",
]
