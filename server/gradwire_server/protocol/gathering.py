"""Joins a body's pieces as they arrive."""

import numpy as np

_FIRST_BYTES = 64 << 10
_MOST_TRUSTED = 256 << 20


class Gathering:
    """Into NumPy's memory, whose huge pages make a large body several times as quick to hold as `bytes` would."""

    def __init__(self, content_length: str | None) -> None:
        expected = min(int(content_length), _MOST_TRUSTED) if content_length else _FIRST_BYTES
        self._memory, self.size = np.empty(expected, np.uint8).data, 0

    def add(self, piece: bytes | memoryview) -> None:
        end = self.size + len(piece)
        if end > len(self._memory):
            earlier, self._memory = self.body, np.empty(2 * end, np.uint8).data
            self._memory[: self.size] = earlier
        self._memory[self.size : end], self.size = piece, end

    @property
    def body(self) -> memoryview:
        return self._memory[: self.size]
