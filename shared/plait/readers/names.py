"""Matching column names that differ in letter case, padding or Unicode form."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence


def tidy(name: str) -> str:
    """A name without padding or doubled spaces, with accents composed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def fold(name: str) -> str:
    """A key that is equal for spellings of one name."""
    return name.lower() if name.isascii() and name.isalnum() else tidy(name).casefold()


def numbered(count: int) -> list[str]:
    """The names of columns that have none."""
    return [f"x{number}" for number in range(1, count + 1)]


class Names:
    """The union of several lists of names, in order of first appearance.

    If one list has both `x` and `X`, they are different columns and match only as they are spelled.
    `spellings[i]` maps each name of the union to its spelling in list i.
    """

    def __init__(self, lists: Iterable[Sequence[str]]) -> None:
        lists = list(lists)
        distinct = {tuple(names): [fold(name) for name in names] for names in lists}
        self._exact = {
            key for keys in distinct.values() for key, count in Counter(keys).items() if count > 1
        }
        self._by_key: dict[str, str] = {}
        spellings = {
            names: {
                self._by_key.setdefault(name if key in self._exact else key, name): name
                for name, key in zip(names, keys, strict=True)
            }
            for names, keys in distinct.items()
        }
        self.spellings = [spellings[tuple(names)] for names in lists]
        self.union = list(self._by_key.values())

    def find(self, name: str) -> str | None:
        """The union's spelling of a name."""
        if self._by_key.get(name) == name:
            return name
        key = fold(name)
        return self._by_key.get(name if key in self._exact else key)
