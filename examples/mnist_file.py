"""Reads the data of the two digit examples."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def load(path: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Images of 28 by 28 and their digits, from an .npz file with x_train, y_train, x_test and y_test."""
    with np.load(path) as file:
        return file[f"x_{part}"].reshape(-1, 28, 28), file[f"y_{part}"].astype(np.int64)
