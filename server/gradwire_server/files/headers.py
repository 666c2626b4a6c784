"""Matches the names that a graph or a formula uses to a table's headers."""

import difflib
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

_MIN_COMPARED_LENGTH, _MIN_SIMILARITY = 3, 0.75
_IGNORED = re.compile(r"^\s*#|[\s_\u200b\ufeff]")
# A bracket such as "(SD)" or "(log)" is not a unit: it says that the column is not the quantity itself.
_UNIT = re.compile(r"[(\[](?!(sd|se|sem|std|stdev|err|error|ci|log\d*|ln)\b)[^(\[]*[)\]]\s*$", re.IGNORECASE)


def _normalize(header: str) -> str:
    return _IGNORED.sub("", unicodedata.normalize("NFKC", header)).casefold()


def _normalize_without_unit(header: str) -> str:
    return _normalize(_UNIT.sub("", header))


# How to compare a name with a header, from the strictest way to the loosest.
_MATCH_LEVELS = ((str.strip, str.strip), (_normalize, _normalize), (_normalize, _normalize_without_unit))


@functools.lru_cache(maxsize=8)  # the search for a header row asks about the same names hundreds of times
def _group_names(names: tuple[str, ...], key: Callable[[str], str]) -> dict[str, set[str]]:
    groups = defaultdict(set)
    for name in names:
        groups[key(name)].add(name)
    groups.pop("", None)
    return dict(groups)


def match_headers(names: Iterable[str], headers: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the headers that match each name best. A name with no match is left out.

    An exact match wins. Next, case, spaces and underscores are ignored; and last, a unit in brackets too. A header that
    matched at one level is not offered at the next.
    """
    names = tuple(names)
    matches: dict[str, list[int]] = {}
    unmatched = dict(enumerate(headers))
    for name_key, header_key in _MATCH_LEVELS:
        names_by_key = _group_names(names, name_key)
        found = defaultdict(list)
        for index, header in unmatched.items():
            for name in names_by_key.get(header_key(header), ()):
                if name not in matches:
                    found[name].append(index)
        matches |= found
        taken = {index for indices in found.values() for index in indices}
        unmatched = {index: header for index, header in unmatched.items() if index not in taken}
    return matches


def mentions_any(text: str, names: Iterable[str]) -> bool:
    """Return whether the text may hold a header that matches one of the names. This is far quicker than matching."""
    normalized = _normalize(text)
    return any(_normalize(name) in normalized for name in names)


def position_of(name: str) -> int:
    """Return the index of the column for which a name such as "2" may stand, or a negative number for other names."""
    return int(name) - 1 if name.isascii() and name.isdecimal() and len(name) < 7 else -1


def match_columns(names: Sequence[str], headers: Sequence[str]) -> dict[str, list[int]]:
    """Like `match_headers`. If no header is a number, a name such as "2" also matches the column at that position."""
    matches = match_headers(names, headers)
    if any(header.isdecimal() for header in headers):
        return matches
    return {name: [position_of(name)] for name in names if 0 <= position_of(name) < len(headers)} | matches


def find_near_miss(name: str, headers: Iterable[str]) -> str | None:
    """Return a header that the name nearly spells or abbreviates, if there is one."""
    key = _normalize(name)
    for header in headers if len(key) >= _MIN_COMPARED_LENGTH else ():
        other = _normalize_without_unit(header)[: 2 * len(key) + 20]
        is_prefix = len(key) > _MIN_COMPARED_LENGTH and other.startswith(key)
        if is_prefix or difflib.SequenceMatcher(None, key, other).ratio() >= _MIN_SIMILARITY:
            return header
    return None


def used_columns(names: Sequence[str], headers: Sequence[str]) -> set[int]:
    """Return the position of every column that one of the names may mean."""
    return {position for positions in match_columns(names, headers).values() for position in positions}
