"""Where a program's inputs come from."""

from typing import Literal, NamedTuple


class Slot(NamedTuple):
    source: Literal["resident", "given", "state", "call"]
    """The session's tensor, the call's value for a leaf, the optimizer's memory, or something else of the call's."""
    name: str
    part: str = ""


KEY = Slot("call", "key")
ROWS = Slot("call", "rows")
COTANGENT = Slot("call", "cotangent")
RATE = Slot("call", "rate")
POSITION = Slot("call", "position")
FACTOR = Slot("state", "", "schedule_factor")
