"""A tenant's UM-Bridge models. Each is written in the listing of its session, and so comes and goes with it."""

import hashlib
import re
import secrets
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import orjson

from gradwire_engine.core.allowance import take_time
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_engine.model.model import Model
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.problems import ConflictError, NotFoundError, QuotaError
from gradwire_server.sessions.bridge import input_shapes
from gradwire_server.sessions.keeper import Keeper
from gradwire_server.sessions.terms import Terms
from gradwire_server.store.schema import Listing

_MOST_A_SESSION = 32


class Publication(NamedTuple):
    session: str
    name: str
    secret: str
    inputs: list[str]
    outputs: list[str]


def published_by(listing: Listing) -> dict[str, Publication]:
    found = orjson.loads(listing.models or "{}")
    return {name: Publication(listing.id, name, **fields) for name, fields in found.items()}


def _written(publications: Iterable[Publication]) -> str | None:
    fields = {p.name: {"secret": p.secret, "inputs": p.inputs, "outputs": p.outputs} for p in publications}
    return orjson.dumps(fields).decode() if fields else None


def _digest(secret: str) -> bytes:
    """Looked up in its place, so that the time of a look-up tells nothing of a secret."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Publisher:
    def __init__(self, listings: Callable[[], Iterable[Listing]]) -> None:
        self._listings, self._lock = listings, threading.RLock()
        self._index: tuple[dict[str, Publication], dict[bytes, Publication]] | None = None

    def by_name(self) -> dict[str, Publication]:
        return self._indexed()[0]

    def by_secret(self, secret: str) -> Publication | None:
        return self._indexed()[1].get(_digest(secret))

    def refresh(self) -> None:
        with self._lock:
            self._index = None

    def publish(
        self, keeper: Keeper, terms: Terms, name: str, signature: m.Signature, url_of: Callable[[str], str]
    ) -> m.Published:
        """A model that is published anew keeps its secret."""

        def checked(model: Model, version: int) -> m.Published:
            if not re.fullmatch(r"[\w.\- ]{1,128}", name):
                raise GraphError(f"a model's name has up to 128 letters, digits, spaces and _.-, got {quote(name)}")
            if name not in own and (other := self.by_name().get(name)):
                raise ConflictError(f"session {quote(other.session)} has a model {quote(name)}", code="model_exists")
            if name not in own and len(own) >= _MOST_A_SESSION:
                raise QuotaError(f"the session has {len(own)} models, which is the limit").after(300)
            input_shapes(model, signature.inputs, {})
            for output in signature.outputs:
                model.graph[output]
            return m.Published(version=version, url=url_of(secret))

        with self._lock:
            own = published_by(keeper.listing)
            secret = own[name].secret if name in own else secrets.token_urlsafe(24)
            new = Publication(keeper.listing.id, name, secret, signature.inputs, signature.outputs)
            try:
                return keeper.change(terms, checked, models=_written((own | {name: new}).values()))
            finally:
                self.refresh()

    def withdraw(self, keeper: Keeper, terms: Terms, name: str) -> m.Changed:
        def checked(_: Model, version: int) -> m.Changed:
            if name not in own:
                raise NotFoundError(
                    f"the session has no model {quote(name)}{suggestion(name, own)}", code="unknown_model"
                )
            return m.Changed(version=version)

        with self._lock:
            own = published_by(keeper.listing)
            try:
                return keeper.change(terms, checked, models=_written(p for p in own.values() if p.name != name))
            finally:
                self.refresh()

    def _indexed(self) -> tuple[dict[str, Publication], dict[bytes, Publication]]:
        if (index := self._index) is None:
            take_time()
            with self._lock:
                found = [p for listing in self._listings() if listing.models for p in published_by(listing).values()]
                index = self._index = {p.name: p for p in found}, {_digest(p.secret): p for p in found}
        return index
