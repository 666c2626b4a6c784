"""The values that a call feeds to a program, and the slots by which the program asks for them."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import errors_at
from gradwire_engine.core.sizes import format_shape, shape_error
from gradwire_engine.graph.graph import Graph


class Slot(NamedTuple):
    """The address of one of a program's input arrays.

    | source | The array is |
    |---|---|
    | resident | the model's own value of the leaf `name` |
    | given | the call's value for the leaf `name` |
    | state | the `part` of the optimizer's state for the parameter `name`, such as its momentum |
    | dirty | the flags that mark which rows of the sparse table `name` have been written |
    | call | anything else that the call brings, such as a tangent or the random key |
    """

    source: Literal["resident", "given", "state", "dirty", "call"]
    name: str
    part: str = ""
    optimizer: str = ""
    """For state, the name of the optimizer that it belongs to. The default optimizer has none."""


RANDOM_KEY = Slot("call", "key")
MINIBATCH_ROWS = Slot("call", "rows")
COTANGENT = Slot("call", "cotangent")
SCHEDULE_POSITION = Slot("call", "position")
SCHEDULE_FACTOR = Slot("state", "", "schedule_factor")

Extras: TypeAlias = Mapping[Slot, Array]
"""The arrays of the "call" slots that a query uses."""
NO_EXTRAS: Extras = {}


def rate_slot(group: int | None) -> Slot:
    """The learning rate of one of an optimizer's groups, or with None its own."""
    return Slot("call", "rate", "" if group is None else f"group {group}")


def tangent_slot(name: str) -> Slot:
    return Slot("call", name, "tangent")


class Feed(NamedTuple):
    """A call's validated inputs, mode and random key."""

    inputs: Mapping[str, Array] = {}
    training: bool = False
    key: tuple[int, int] = (0, 0)
    resident: Mapping[str, Array] = {}
    """Only in a tape: the model's tensors as they were at the forward pass."""
    check_finite: bool = False
    batch: tuple[str, ...] = ()
    """The names whose inputs or tangents have a leading axis of points."""
    is_rough: bool = False
    """Whether the results serve only to compare a search's starts, so that a few digits of them will do."""


def is_batched(graph: Graph, feed: Feed, name: str, array: Array) -> bool:
    """Whether this input or tangent of the node `name` has the leading axis of points."""
    return name in feed.batch and array.ndim == graph[name].ndim + 1


def batched_arrays(graph: Graph, feed: Feed, extras: Extras) -> dict[Slot, Array]:
    """Return the inputs and tangents that hold a batch of points, after checking that their lengths agree."""
    batched: dict[Slot, Array] = {}
    for name in feed.batch:
        expected = format_shape(("points", *graph[name].shape))
        given = {Slot("given", name): feed.inputs.get(name), tangent_slot(name): extras.get(tangent_slot(name))}
        found = {slot: x for slot, x in given.items() if x is not None and is_batched(graph, feed, name, x)}
        batched |= found
        lengths = list(dict.fromkeys(map(len, batched.values())))
        with errors_at(name):
            if not found:
                raise shape_error(
                    f"it is in batch, so the call must bring an input or a tangent of shape {expected} for it"
                )
            if len(lengths) > 1:
                raise shape_error(f"all in batch must have the same number of points, got {format_shape(lengths)}")
    return batched
