"""How one thread tells the work on another to stop, or to pause."""

import ctypes

import numpy as np

from gradwire_engine.core.dtypes import Array

POLL_SECONDS = 0.05
"""How often a waiting thread checks whether it has been cancelled."""

_Flags = ctypes.c_int64 * 2


class Cancelled(Exception):
    """The work was cancelled, and the call or step that was under way has changed nothing."""


class CancelToken:
    """Two flags in plain memory, so that the runner can read them without the interpreter."""

    def __init__(self) -> None:
        self._flags = _Flags()
        self.cancel_address = ctypes.addressof(self._flags)
        self.pause_address = self.cancel_address + 8

    @property
    def is_cancelled(self) -> bool:
        return bool(self._flags[0])

    @property
    def cancel_flag(self) -> Array:
        """An array whose first element is set when the work is cancelled, for a numba function to watch."""
        return np.ctypeslib.as_array(self._flags)

    def cancel(self) -> None:
        self._flags[0] = 1

    def request_pause(self, requested: bool) -> None:
        """While a pause is requested, a resumable run returns at the first point where its state is consistent."""
        self._flags[1] = requested


NEVER_CANCELLED = CancelToken()
"""The token of work that nobody can cancel or pause. Its flags are never set."""
