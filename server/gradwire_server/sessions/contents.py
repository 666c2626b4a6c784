"""What a session has in memory while it is in use, and how that lies on its shelf."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gradwire_engine.core.allowance import current_allowance, take_time
from gradwire_engine.core.dtypes import Array
from gradwire_engine.graph.declarations import Declaration
from gradwire_engine.model import snapshot
from gradwire_engine.model.ledger import Change, Ledger
from gradwire_engine.model.model import Model
from gradwire_engine.runtime.team import Team
from gradwire_server.protocol.messages import JobInfo
from gradwire_server.protocol.problems import StorageError
from gradwire_server.sessions.documents import documents_under, filed
from gradwire_server.sessions.receipts import Receipts
from gradwire_server.store.database import Transaction
from gradwire_server.store.schema import Listing
from gradwire_server.store.shelf import Shelf

KEPT_JOBS = 32

_HEAD, _GRAPH, _JOB, _RUNNING = "gradwire/head", "gradwire/graph/", "gradwire/job/", "gradwire/running/"
_QUICK_BYTES = 512 << 10


class Contents:
    """With no shelf, nothing is saved, and nothing is tracked for that."""

    def __init__(self, model: Model, shelf: Shelf | None, stored: Mapping[str, Array] | None = None) -> None:
        self.model, self.shelf = model, shelf
        self.receipts = Receipts(stored or {})
        ended = map(JobInfo.read, documents_under(_JOB, stored or {}).values())
        self.ended_jobs = {info.id: info for info in sorted(ended, key=lambda info: info.version)}
        self.unfinished: dict[str, Any] = documents_under(_RUNNING, stored or {})
        """The `request`, `info` and `bookmark` of the job that was running when this was stored."""
        self.latest_bytes = 0
        self._parts: list[list[Declaration]] = model.graph.parts if stored else []
        self._pending: dict[str, Change] = {}
        if shelf:
            model.ledger = Ledger(snapshot.arrays_of(model) if stored else {})

    @classmethod
    def loaded(cls, shelf: Shelf, team: Team) -> "Contents":
        stored = shelf.read()
        if _HEAD not in stored:
            raise StorageError("the stored session is damaged: all its pieces are missing", code="damaged")
        parts = documents_under(_GRAPH, stored)
        head = snapshot.Head.read(documents_under(_HEAD, stored)[""])
        return cls(snapshot.restored(head, [parts[str(k)] for k in range(len(parts))], stored, team), shelf, stored)

    def ready_to_save(self) -> AbstractContextManager[None]:
        """A caller in a hurry goes on only if saving within the block is sure to be quick."""
        if not (self.shelf and current_allowance().hurried):
            return nullcontext()
        if self.shelf.is_due or self.latest_bytes > _QUICK_BYTES:
            take_time()
        return self.shelf.store.reserved()

    def include(self, changes: Sequence[Change]) -> None:
        """In the next save."""
        if self.shelf:
            self._pending |= {change.name: change for change in changes}

    def note_running(self, **documents: object) -> None:
        if self.shelf:
            self.include([filed(_RUNNING + name, document) for name, document in documents.items()])

    def note_ended(self, info: JobInfo) -> None:
        self.note_running(request=None, info=None, bookmark=None)
        ended = self.ended_jobs | {info.id: info}
        dropped = list(ended)[:-KEPT_JOBS]
        self.ended_jobs = dict(list(ended.items())[-KEPT_JOBS:])
        if self.shelf:
            self.include([filed(_JOB + info.id, info), *(filed(_JOB + job, None) for job in dropped)])

    def save(self, transaction: Transaction, listing: Listing) -> None:
        """All that has changed since the last save that was committed."""
        ledger, parts = self.model.ledger, self.model.graph.parts
        assert self.shelf is not None
        assert ledger is not None
        changes = list(ledger.changes(snapshot.arrays_of(self.model)))
        documents = [filed(_HEAD, snapshot.head_of(self.model)), *self._new_parts(), *self._pending.values()]
        self.shelf.write(transaction, changes + documents)
        transaction.run("put_listing", [listing._asdict()])

        def settle() -> None:
            ledger.settle(changes)
            self._parts, self._pending, self.latest_bytes = parts, {}, transaction.size

        transaction.afterwards.append(settle)

    def _new_parts(self) -> Iterator[Change]:
        if (parts := self.model.graph.parts) is not self._parts:
            for number, part in enumerate(parts):
                if number >= len(self._parts) or part is not self._parts[number]:
                    yield filed(f"{_GRAPH}{number}", snapshot.nodes_of(part))
