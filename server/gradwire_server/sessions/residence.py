"""Where one session is: in memory, in the store, or both."""

from gradwire_engine.model.model import Model
from gradwire_server.sessions.contents import Contents
from gradwire_server.sessions.grounds import Grounds
from gradwire_server.store.database import Transaction
from gradwire_server.store.schema import Listing
from gradwire_server.store.shelf import Shelf


class Residence:
    """The store has the last word: if a change cannot be saved, memory is dropped, and the next call loads it anew."""

    def __init__(self, grounds: Grounds, listing: Listing, durable: bool, model: Model | None = None) -> None:
        """Without a model, the session is in the store."""
        self.store, self._team = grounds.store if durable else None, grounds.team
        self.listing = self._saved = listing
        self.contents = Contents(model, self._shelf()) if model else None
        self._is_erased = False

    def loaded(self) -> Contents:
        shelf = self._shelf()
        assert shelf is not None
        return Contents.loaded(shelf, self._saved.version, self._team)

    @property
    def is_in_doubt(self) -> bool:
        """Whether memory may have the only whole copy."""
        return bool(self.contents and self.contents.shelf and self.contents.shelf.is_in_doubt)

    def unload(self) -> None:
        if self.is_in_doubt:
            self.try_to_save()
        if self.store and self.listing == self._saved:
            self.contents = None

    def commit(self, listing: Listing) -> None:
        """The session is as it is now from here on; or, if this raises, as it was last saved."""
        self.listing = listing
        try:
            self.try_to_save()
        except BaseException:
            self.listing, self.contents = self._saved._replace(job=None), None
            raise

    def try_to_save(self) -> None:
        if self.store:
            self.store.commit(self.save)

    def save(self, transaction: Transaction) -> None:
        def settle() -> None:
            self._saved = listing

        listing, contents = self.listing, self.contents
        if not self._is_erased:  # a job saves outside of any turn
            contents.save(transaction, listing) if contents else transaction.run("put_listing", [listing])
            transaction.afterwards.append(settle)

    def erase(self, transaction: Transaction) -> None:
        def settle() -> None:
            self._is_erased = True

        if shelf := self._shelf():
            shelf.erase(transaction)
            transaction.run("drop_listing", [self.listing[:2]])
            transaction.afterwards.append(settle)

    def _shelf(self) -> Shelf | None:
        return Shelf(self.store, self.listing.tenant, self.listing.id) if self.store else None
