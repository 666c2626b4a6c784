"""Waiting for Ray on a thread that may be told to stop."""

from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from gradwire_engine.core.allowance import LOOK_SECONDS, take_time


def waited(reference: Any) -> Any:
    """Its value. The work is cancelled if this thread is told to stop."""
    try:
        while True:
            take_time()
            with suppress(GetTimeoutError):
                return ray.get(reference, timeout=LOOK_SECONDS)
    except RayError:
        raise
    except BaseException:
        ray.cancel(reference)
        raise
