"""What a program is to compute."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.tensor import Tensor

ResultKey: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class Guard:
    """A float64 scalar that must be finite, or the program stops before it has changed anything."""

    value: Tensor
    failure: Callable[[], GradwireError]


@dataclass
class Plan:
    results: dict[ResultKey, Tensor] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    updates: dict[Tensor, Tensor] = field(default_factory=dict)
    """The new value of each placeholder that is changed in place."""
