"""Which rows of a sparse table steps have written."""

import math

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.memory import zeros

ROWS_A_FLAG = {"rows": 1, "blocks": 256}


class Touched:
    """The flags that steps set on a table's rows, and on blocks of rows, so that finding them reads little else."""

    def __init__(self, rows: int) -> None:
        self.flags = {part: zeros([self.length(rows, part)], "bool") for part in ROWS_A_FLAG}

    @staticmethod
    def length(rows: int, part: str) -> int:
        block = ROWS_A_FLAG["blocks"]
        return math.ceil(rows / block) * block // ROWS_A_FLAG[part]

    def rows(self) -> Array:
        block, blocks = ROWS_A_FLAG["blocks"], self.flags["blocks"].nonzero()[0]
        which, within = np.divmod(self.flags["rows"].reshape(-1, block).take(blocks, 0).ravel().nonzero()[0], block)
        return np.asarray(blocks[which] * block + within)

    def clear(self, rows: Array | None) -> None:
        self.flags["rows"][slice(None) if rows is None else rows] = False
        self.flags["blocks"].fill(False)
