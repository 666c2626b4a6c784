"""Which column a name means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

_IGNORED = re.compile(r"^\s*#|[\s_\u200b\ufeff]")
# Some brackets say that the column is not the quantity itself.
_UNIT = re.compile(r"[(\[](?!(sd|se|sem|std|stdev|err|error|ci|log\d*|ln)\b)[^(\[]*[)\]]\s*$", re.IGNORECASE)


def _folded(header: str) -> str:
    return _IGNORED.sub("", unicodedata.normalize("NFKC", header)).casefold()


def places_of(names: Iterable[str], headers: Sequence[str]) -> dict[str, list[int]]:
    """The columns that fit each name best: exactly; or but for case, spaces and underscores; or but for a unit too."""
    places: dict[str, list[int]] = {}
    left, free = set(names), dict(enumerate(headers))
    for of_name, of_header in (
        (str.strip, str.strip),
        (_folded, _folded),
        (_folded, lambda h: _folded(_UNIT.sub("", h))),
    ):
        by_form = defaultdict(list)
        for place, header in free.items():
            by_form[of_header(header)].append(place)
        found = {name: by_form[form] for name in left if (form := of_name(name)) and form in by_form}
        places, left = places | found, left - found.keys()
        taken = {place for columns in found.values() for place in columns}
        free = {place: header for place, header in free.items() if place not in taken}
    return places
