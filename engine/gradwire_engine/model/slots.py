"""Where a program's inputs come from."""

from typing import Literal, NamedTuple

STATE = "gradwire/optimizer/"


class Slot(NamedTuple):
    source: Literal["resident", "given", "state", "touched", "call"]
    """The session's tensor, the call's value for a leaf, the optimizer's memory, the flags that steps set on a sparse
    table's rows, or something else of the call's.
    """
    name: str
    part: str = ""

    @property
    def array_name(self) -> str:
        """In a snapshot."""
        return f"{STATE}{self.name}/{self.part}" if self.source == "state" else self.name


KEY = Slot("call", "key")
ROWS = Slot("call", "rows")
COTANGENT = Slot("call", "cotangent")
RATE = Slot("call", "rate")
POSITION = Slot("call", "position")
FACTOR = Slot("state", "", "schedule_factor")
