"""What a program's latest passes took, alone and with helpers.

Helpers can slow a short pass, by an amount that depends on how far apart the cores are, and on the load. So it is
measured. The results are the same either way.
"""

import math
from collections import deque

_SURE_GAIN_SECONDS = 1e-3
_RUNS_A_TRIAL = 64


class Timing:
    def __init__(self) -> None:
        self.least = math.inf
        """What a pass takes when nothing is in its way."""
        self._runs = 0
        self._alone, self._helped = deque([math.inf], maxlen=3), deque([math.inf], maxlen=3)

    def wants_helpers(self) -> bool:
        self._runs += 1
        alone, helped = min(self._alone.copy()), min(self._helped.copy())  # other threads may append
        is_trial = self._runs % _RUNS_A_TRIAL == 0 or (self._runs < 16 and self._runs % 4 == 0)
        return helped > _SURE_GAIN_SECONDS or (helped < alone) != is_trial

    def record(self, seconds: float, helped: bool) -> None:
        self.least = min(self.least, seconds)
        (self._helped if helped else self._alone).append(seconds)
