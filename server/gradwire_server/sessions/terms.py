"""What a caller asks of a change: that it happens at most once, and only to the version that it has seen."""

import functools
from collections.abc import Callable, Iterable

from xxhash import xxh3_128

from gradwire_engine.core.errors import GraphError, quote
from gradwire_server.protocol.codecs import Bytes
from gradwire_server.protocol.problems import StaleError

_LONGEST_KEY = 255


class Terms:
    def __init__(
        self, key: bytes | None = None, versions: bytes | None = None, request: Callable[[], Iterable[Bytes]] = tuple
    ) -> None:
        """`versions` is as in If-Match. `request` gives the bytes that tell this request from any other."""
        if key is not None and not 0 < len(key) <= _LONGEST_KEY:
            raise GraphError(f"an idempotency key has 1 to {_LONGEST_KEY} characters, got {len(key)}")
        self.key = key.decode("latin-1") if key else None
        self._versions, self._request = versions, request

    @functools.cached_property
    def fingerprint(self) -> bytes:
        digest = xxh3_128()
        for part in self._request():
            digest.update(part)
        return digest.digest()

    def check(self, version: int) -> None:
        if self._versions is not None:
            asked = self._versions.decode("latin-1")
            named = {tag.strip().removeprefix("W/").strip('"') for tag in asked.split(",")}
            if named.isdisjoint(("*", str(version))):
                raise StaleError(f"the session is at version {version}, and If-Match asks for {quote(asked)}")
